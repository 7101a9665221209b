"""Forwards one request upstream, and its reply back. Bodies are streamed both ways, and no stream times out."""

import asyncio

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import GuestError, InvalidError
from agentenv_plugins.proxy import bodies, heads, splice, tunnel
from agentenv_plugins.proxy.connection import Client, Upstream
from agentenv_plugins.proxy.message import Message, StreamError
from agentenv_plugins.proxy.pools import GuestPool, Pool

_IDEMPOTENT = (b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE")
_ENVD_STREAM = envd.STREAM_CONTENT_TYPE.encode()


class Exchange:
    def __init__(self, client: Client, request: Message, pool: Pool, port: int | None = None) -> None:
        """`port` is the guest's, if the request is for one."""
        self._client = client
        self._request = request
        self._pool = pool
        self._is_for_envd = port == envd.PORT
        self._upstream: Upstream | None = None
        self._upload: asyncio.Task[None] | None = None
        self._is_replying = False
        self._frames: bodies.Frames | None = None

    async def run(self, head: bytes) -> None:
        """Raises an AgentenvError only while the client has been sent nothing."""
        pool, task = self._pool, self._client.task
        pool.users.add(task)
        try:
            upstream, reply = await self._get_reply(head)
            await self._forward_reply(upstream, reply)
            if self._has_ended_cleanly(reply):
                pool.keep(upstream)
                self._upstream = None
        except StreamError as error:
            self._fail(f"{pool.upstream_name} broke off its reply ({error})")
        except asyncio.CancelledError:
            if pool.end_reason is None or task.uncancel():  # cancelled by something other than the pool, or by both
                raise
            self._fail(pool.end_reason)
        finally:
            pool.users.remove(task)
            if self._upload:
                self._upload.cancel()
            if self._upstream:
                self._upstream.transport.abort()

    async def _get_reply(self, head: bytes) -> tuple[Upstream, Message]:
        request, kept = self._request, self._pool.take()
        upstream = self._upstream = kept or await self._pool.connect()
        self._send(upstream, head)
        try:
            reply = await upstream.next_message()
            while reply.status < 200 and not reply.upgrades:
                reply = await upstream.next_message()
        except StreamError:
            if not kept or request.method not in _IDEMPOTENT or request.declares_a_body:
                raise
            upstream.transport.abort()  # a server may close a keep-alive connection just as it is reused
            self._pool.close()
            return await self._get_reply(head)
        if reply.upgrades and not request.upgrades:
            raise StreamError("an upgrade that nobody asked for would hand it the client's next requests")
        return upstream, reply

    def _send(self, upstream: Upstream, head: bytes) -> None:
        request = self._request
        if request.upgrades:  # until the upgrade is accepted, what follows would be read as unchecked requests
            upstream.write(head)
            return
        encode = bodies.chunked if request.chunked else bodies.identity
        upstream.write(head, *encode(self._client.take(request), request.is_complete))
        if not request.is_complete:
            self._upload = asyncio.create_task(self._stream_body(upstream, encode))

    async def _stream_body(self, upstream: Upstream, encode: bodies.Encoding) -> None:
        try:
            await self._client.copy(self._request, upstream, encode=encode)
        except StreamError as error:
            upstream.failure = error  # or a reply that ends with its connection would pass for whole
            upstream.transport.abort()

    async def _forward_reply(self, upstream: Upstream, reply: Message) -> None:
        client, request = self._client, self._request
        self._is_replying = True
        if reply.upgrades:
            client.write(heads.for_client(reply, request, heads.UPGRADE))
            await tunnel.run(client, request, upstream, reply)
        elif request.method == b"HEAD" or reply.status in (204, 304):
            length = None if reply.status == 204 else reply.length
            client.write(heads.for_client(reply, request, heads.content_length(length)))
        elif reply.length is not None:
            head = heads.for_client(reply, request, heads.content_length(reply.length))
            is_long = reply.length >= splice.MIN_BYTES and isinstance(self._pool, GuestPool)
            if is_long and not (client.is_encrypted or upstream.is_encrypted):
                await splice.copy_reply(upstream, reply, client, head)
            else:
                await upstream.copy(reply, client, head)
        elif not request.is_http_1_1:
            request.keep_alive = False
            await upstream.copy(reply, client, heads.for_client(reply, request, b""))
        elif self._is_for_envd and reply.headers.get(b"content-type", b"").startswith(_ENVD_STREAM):
            client.write(heads.for_client(reply, request, heads.CHUNKED))
            self._frames = bodies.Frames()
            await upstream.copy(reply, client, encode=self._frames.encode)
        else:
            await upstream.copy(reply, client, heads.for_client(reply, request, heads.CHUNKED), bodies.chunked)

    def _has_ended_cleanly(self, reply: Message) -> bool:
        """Whether the upstream connection can be reused: no bytes of this exchange are left to leak into the next."""
        is_sent = self._request.is_complete and (not self._upload or self._upload.done())
        return is_sent and reply.is_complete and reply.keep_alive and not reply.unread

    def _fail(self, problem: str) -> None:
        """Reports the failure to the client: as a last frame, a reset or an error status, by what has been sent."""
        client = self._client
        if self._frames:
            client.write(*self._frames.end_with(problem))
        elif self._is_replying:
            client.reset()
        elif client.failure and not self._request.is_complete:
            raise InvalidError(f"the request's body is broken: {client.failure}")
        else:
            raise GuestError(problem)
