"""A connection, read as messages. A side that sends faster than the other reads is held back."""

import asyncio
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from agentenv_plugins.proxy import bodies
from agentenv_plugins.proxy.message import Message, WireError
from agentenv_plugins.proxy.parsers import Parser, ReplyParser, RequestParser

MAX_UNREAD_BYTES = 256 << 10


class Wire(asyncio.Protocol):
    """For one reader at a time."""

    transport: asyncio.Transport

    def __init__(self, parser: Parser) -> None:
        self.failure: WireError | None = None
        """What a reader gets once it has had all that came before."""
        self.idle_since: float | None = None
        self._parser = parser
        self._loop = asyncio.get_running_loop()
        self._unread_bytes = 0
        self._arrival: asyncio.Future[None] | None = None
        self._room = asyncio.Event()
        self._room.set()

    def has_idled(self, seconds: float) -> bool:
        return self.idle_since is not None and time.monotonic() - self.idle_since > seconds

    # Reading.

    async def next_message(self) -> Message:
        while not self._parser.messages:
            await self.arrival()
        return self._parser.messages.popleft()

    def take(self, message: Message) -> list[bytes]:
        """What has arrived of its body since the last call."""
        pieces, message.unread = message.unread, []
        if not self._parser.messages:
            self._read_on()
        return pieces

    def arrival(self) -> asyncio.Future[None]:
        """Resolves when there may be more to take. Take all there is before you ask."""
        if self.failure:
            raise self.failure
        self._read_on()
        self._arrival = self._loop.create_future()
        return self._arrival

    async def copy(
        self, message: Message, sink: "Wire", head: bytes = b"", encode: bodies.Encoding = bodies.as_it_is
    ) -> None:
        """The rest of its body. A short one leaves in one packet with `head`."""
        while True:
            sink.write(head, *encode(self.take(message), message.whole))
            if message.whole:
                return
            head = b""
            await sink.drain()
            if not (message.unread or message.whole):
                await self.arrival()

    def _read_on(self) -> None:
        was_paused, self._unread_bytes = self._unread_bytes > MAX_UNREAD_BYTES, 0
        if was_paused and not self.transport.is_closing():
            self.transport.resume_reading()

    def _wake_the_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    # Writing.

    def write(self, *pieces: bytes) -> None:
        """What goes to a closed connection is dropped. Its reader is the one to learn of that."""
        if not self.transport.is_closing():
            self.transport.write(b"".join(filter(None, pieces)))  # a lone piece is not copied

    async def drain(self) -> None:
        if not self._room.is_set():
            await self._room.wait()

    # Called by the transport.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.failure:
            return
        self._unread_bytes += len(data)
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self.transport.pause_reading()
        try:
            self._parser.feed(data)
        except WireError as error:
            self.failure = error
        self._wake_the_reader()

    def eof_received(self) -> None:
        """A side that has finished sending has left. The transport now closes, but would first wait for it to read."""
        if self.transport.get_write_buffer_size():
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser.close(in_order=not (error or self.failure))
        self.failure = self.failure or WireError("the connection closed")
        self._room.set()
        self._wake_the_reader()

    def pause_writing(self) -> None:
        self._room.clear()

    def resume_writing(self) -> None:
        self._room.set()


class Client(Wire):
    """A connection that brings requests. One task serves it, and is cancelled when the client leaves."""

    task: asyncio.Task[None]

    def __init__(self, serve: Callable[["Client"], asyncio.Task[None]]) -> None:
        super().__init__(RequestParser())
        self.is_dismissed = False
        self._serve = serve

    def dismiss(self) -> None:
        """The request that is under way, if any, is its last."""
        self.is_dismissed = True
        if self.idle_since is not None:
            self.transport.close()
            if not self.transport.get_write_buffer_size():  # or TLS would wait for the client to answer
                self.transport.abort()

    def reset(self) -> None:
        """Unlike a plain close, no client takes this for the end of a body."""
        if not self.transport.is_closing():
            with suppress(OSError):  # under TLS, the socket is gone before the transport says so
                connection = self.transport.get_extra_info("socket")
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.task = self._serve(self)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.task.cancel()  # or a silent stream would be held for ever


class Link(Wire):
    """A connection that brings replies."""

    def __init__(self) -> None:
        super().__init__(ReplyParser())

    def is_quiet(self) -> bool:
        """It is open, and has sent nothing that could pass for the reply to a later request."""
        return self._parser.is_empty() and not (self.failure or self.transport.is_closing())
