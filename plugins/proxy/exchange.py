"""One request's way to its far end, and back. Bodies are streamed both ways, and no stream times out."""

import asyncio

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import GuestError, InvalidError
from agentenv_plugins.proxy import bodies, heads, tunnel
from agentenv_plugins.proxy.message import Message, WireError
from agentenv_plugins.proxy.pools import Pool
from agentenv_plugins.proxy.wire import Client, Link

_IDEMPOTENT = (b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE")
_ENVD_STREAM = envd.STREAM_CONTENT_TYPE.encode()


class Exchange:
    def __init__(self, client: Client, request: Message, pool: Pool, port: int | None = None) -> None:
        """`port` is the guest's, if the request is for one."""
        self._client = client
        self._request = request
        self._pool = pool
        self._is_for_envd = port == envd.PORT
        self._link: Link | None = None
        self._upload: asyncio.Task[None] | None = None
        self._is_replying = False
        self._is_in_frames = False

    async def run(self, head: bytes) -> None:
        """Raises an AgentenvError only while the client has been sent nothing."""
        pool, task = self._pool, self._client.task
        pool.users.add(task)
        try:
            link, reply = await self._ask(head)
            await self._pass_back(link, reply)
            if self._has_ended_cleanly(reply):
                pool.keep(link)
                self._link = None
        except WireError as error:
            self._fail(f"{pool.far_end} broke off its reply ({error})")
        except asyncio.CancelledError:
            if pool.farewell is None or task.uncancel():  # it is not the pool that cancels us, or not only
                raise
            self._fail(pool.farewell)
        finally:
            pool.users.remove(task)
            if self._upload:
                self._upload.cancel()
            if self._link:
                self._link.transport.abort()

    async def _ask(self, head: bytes) -> tuple[Link, Message]:
        request, kept = self._request, self._pool.take()
        link = self._link = kept or await self._pool.connect()
        self._send(link, head)
        try:
            reply = await link.next_message()
            while reply.status < 200 and not reply.upgrades:
                reply = await link.next_message()
        except WireError:
            if not kept or request.method not in _IDEMPOTENT or request.declares_a_body:
                raise
            link.transport.abort()  # a server may close a kept connection just as it is used again
            self._pool.close()
            return await self._ask(head)
        if reply.upgrades and not request.upgrades:
            raise WireError("an upgrade that nobody asked for would hand it the client's next requests")
        return link, reply

    def _send(self, link: Link, head: bytes) -> None:
        request = self._request
        if request.upgrades:  # until the far end agrees, it would read what follows as requests that nobody has checked
            link.write(head)
            return
        encode = bodies.in_chunks if request.chunked else bodies.as_it_is
        link.write(head, *encode(self._client.take(request), request.whole))
        if not request.whole:
            self._upload = asyncio.create_task(self._send_the_rest(link, encode))

    async def _send_the_rest(self, link: Link, encode: bodies.Encoding) -> None:
        try:
            await self._client.copy(self._request, link, encode=encode)
        except WireError:
            link.transport.abort()

    async def _pass_back(self, link: Link, reply: Message) -> None:
        client, request = self._client, self._request
        self._is_replying = True
        if reply.upgrades:
            client.write(heads.for_client(reply, request, heads.UPGRADE))
            await tunnel.splice(client, request, link, reply)
        elif request.method == b"HEAD" or reply.status in (204, 304):
            length = None if reply.status == 204 else reply.length
            client.write(heads.for_client(reply, request, heads.content_length(length)))
        elif reply.length is not None:
            await link.copy(reply, client, heads.for_client(reply, request, heads.content_length(reply.length)))
        elif not request.is_http_1_1:
            request.keep_alive = False
            await link.copy(reply, client, heads.for_client(reply, request, b""))
        elif self._is_for_envd and reply.headers.get(b"content-type", b"").startswith(_ENVD_STREAM):
            client.write(heads.for_client(reply, request, heads.CHUNKED))
            self._is_in_frames = True
            await link.copy(reply, client, encode=bodies.in_whole_frames())
        else:
            await link.copy(reply, client, heads.for_client(reply, request, heads.CHUNKED), bodies.in_chunks)

    def _has_ended_cleanly(self, reply: Message) -> bool:
        """So that nothing of this exchange could be taken for part of the next on its connection."""
        is_sent = self._request.whole and (not self._upload or self._upload.done())
        return is_sent and reply.whole and reply.keep_alive and not reply.unread

    def _fail(self, problem: str) -> None:
        """Say so in the clearest way that is still open."""
        client = self._client
        if self._is_in_frames:
            client.write(*bodies.last_frame(problem))
        elif self._is_replying:
            client.reset()
        elif client.failure and not self._request.whole:
            raise InvalidError(f"the request's body is broken: {client.failure}")
        else:
            raise GuestError(problem)
