"""Carries a guest's HTTP requests to one server, one at a time, and streams the replies back."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress

from anyio import EndOfStream
from anyio.abc import ByteStream

from agentenv_plugins.gateway.headers import Header
from agentenv_plugins.gateway.replies import Reply, own_reply
from agentenv_plugins.gateway.requests import MAX_HEAD_BYTES, RefusalError, Request, RequestParser
from agentenv_plugins.gateway.streams import BROKEN, end_sending, pipe


class Server(ABC):
    keeps_its_connection: bool
    """Or else each request gets a new one."""

    @abstractmethod
    def headers_for(self, request: Request) -> list[Header]:
        """All but those of framing. It may raise RefusalError."""

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[ByteStream]:
        """It may raise RefusalError."""


class Relay:
    def __init__(self, guest: ByteStream, server: Server) -> None:
        self._guest, self._server = guest, server
        self._parser = RequestParser()
        self._is_sent = False
        """All of the present request has gone to the server."""

    async def run(self) -> None:
        """If it raises, the guest's connection must be reset, so that no part of a reply passes for the whole."""
        try:
            goes_on = await self._await_request()
            while goes_on:
                goes_on = await self._use_a_connection() and await self._await_request()
        except RefusalError as refusal:
            await self._guest.send(own_reply(refusal))

    async def _use_a_connection(self) -> bool:
        """Returns whether the guest's connection goes on."""
        keeps = self._server.keeps_its_connection
        async with AsyncExitStack() as stack:
            upstream: ByteStream | None = None
            while True:
                request = self._parser.requests.popleft()
                head = request.head(self._server.headers_for(request), keep_alive=keeps)
                upstream = upstream or await stack.enter_async_context(self._server.connect())
                goes_on = await self._exchange(request, head, upstream)
                if not (goes_on and keeps):
                    return goes_on
                if not await self._await_request_while_open(upstream):
                    return False

    async def _await_request(self) -> bool:
        while not self._parser.requests:
            if self._parser.failure:
                raise self._parser.failure
            try:
                self._parser.feed(await self._guest.receive())
            except EndOfStream:
                return False
        return True

    async def _await_request_while_open(self, upstream: ByteStream) -> bool:
        """The guest must learn that the server has closed an idle connection, as it would without a gateway."""

        async def closed() -> None:
            with suppress(*BROKEN):
                await upstream.receive()

        tasks = arrival, closing = asyncio.create_task(self._await_request()), asyncio.create_task(closed())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return not closing.done() and arrival.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _exchange(self, request: Request, head: bytes, upstream: ByteStream) -> bool:
        self._is_sent, refusal = False, None
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(self._send_request(request, head, upstream))
            try:
                goes_on = await self._pass_reply(request, upstream)
            except RefusalError as error:  # which the group would wrap
                refusal = error
            sending.cancel()
        if refusal:
            raise refusal
        return goes_on

    async def _send_request(self, request: Request, head: bytes, upstream: ByteStream) -> None:
        while not self._is_sent:
            try:
                await upstream.send(head + request.take_body())
            except BROKEN:  # the server may have answered without reading it all
                return
            head, self._is_sent = b"", request.is_complete
            if not self._is_sent:
                if self._parser.failure:
                    raise ConnectionError("the request's framing is broken")
                self._parser.feed(await self._guest.receive())
        if not (request.websocket or self._parser.requests or self._parser.failure):
            try:  # a server that learns that its client has left can stop generating
                self._parser.feed(await self._guest.receive())
            except EndOfStream:
                with suppress(*BROKEN):
                    await end_sending(upstream)

    async def _pass_reply(self, request: Request, upstream: ByteStream) -> bool:
        head, rest = await _receive_head(upstream, b"")
        while (reply := Reply(head, request)).status < 200:
            if reply.status == 101 and not request.websocket:
                raise RefusalError(502, "the server changed protocols unasked")
            await self._guest.send(head)
            if reply.status == 101:  # only now may the guest's bytes reach the server unread
                await self._guest.send(rest)
                await upstream.send(bytes(request.unread))
                await pipe(self._guest, upstream)
                return False
            head, rest = await _receive_head(upstream, rest)

        server_allows = reply.server_stays or not self._server.keeps_its_connection
        goes_on = request.keep_alive and self._is_sent and reply.can_be_followed and server_allows
        reply.feed(rest)
        await self._guest.send(reply.head(keep_alive=goes_on) + rest)
        try:
            while not reply.is_complete:
                reply.feed(data := await upstream.receive())
                await self._guest.send(data)
        except EndOfStream:  # the guest finds a framed reply cut short, just as we have
            return False
        return goes_on


async def _receive_head(upstream: ByteStream, data: bytes) -> tuple[bytes, bytes]:
    """And what has followed it."""
    while (end := data.find(b"\r\n\r\n")) < 0:
        if len(data) > MAX_HEAD_BYTES:
            raise RefusalError(502, "the server's headers are too long")
        try:
            data += await upstream.receive()
        except BROKEN:
            raise RefusalError(502, "the server closed the connection without a reply") from None
    return data[: end + 4], data[end + 4 :]
