"""HTTP connections as asyncio protocols, read as messages, with backpressure in both directions."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from agentenv_host.plugin.sockets import reset_on_close
from agentenv_plugins.proxy import bodies
from agentenv_plugins.proxy.message import Message, StreamError
from agentenv_plugins.proxy.parsers import Parser, ReplyParser, RequestParser
from agentenv_plugins.proxy.protocol import Handover

MAX_UNREAD_BYTES = 256 << 10


class Connection(asyncio.Protocol):
    """For one reader at a time."""

    transport: asyncio.Transport

    def __init__(self, parser: Parser) -> None:
        self.failure: StreamError | None = None
        """Raised to the reader once it has consumed all that arrived before the failure."""
        self.idle_since: float | None = None
        self._parser = parser
        self._loop = asyncio.get_running_loop()
        self._unread_bytes = 0
        self._arrival: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def is_encrypted(self) -> bool:
        return self.transport.get_extra_info("sslcontext") is not None

    def has_idled(self, seconds: float) -> bool:
        return self.idle_since is not None and time.monotonic() - self.idle_since > seconds

    def duplicate(self) -> socket.socket:
        """Another descriptor for the connection, which must be open."""
        return socket.socket(fileno=os.dup(self.transport.get_extra_info("socket").fileno()))

    # Reading.

    async def next_message(self) -> Message:
        while not self._parser.messages:
            await self.arrival()
        return self._parser.messages.popleft()

    def take(self, message: Message) -> list[bytes]:
        """Returns the body pieces that have arrived since the last call."""
        pieces, message.unread = message.unread, []
        if not self._parser.messages:
            self._resume_reading()
        return pieces

    def arrival(self) -> asyncio.Future[None]:
        """Resolves when more data may have arrived. Consume what is buffered before calling this."""
        if self.failure:
            raise self.failure
        self._resume_reading()
        self._arrival = self._loop.create_future()
        return self._arrival

    async def copy(
        self, message: Message, sink: "Connection", head: bytes = b"", encode: bodies.Encoding = bodies.identity
    ) -> None:
        """Streams the rest of the message's body to `sink`. A short body leaves in one packet with `head`."""
        while True:
            sink.write(head, *encode(self.take(message), message.is_complete))
            if message.is_complete:
                return
            head = b""
            await sink.drain()
            if not (message.unread or message.is_complete):
                await self.arrival()

    def _resume_reading(self) -> None:
        was_paused, self._unread_bytes = self._unread_bytes > MAX_UNREAD_BYTES, 0
        if was_paused and not self.transport.is_closing():
            self.transport.resume_reading()

    def _wake_the_reader(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    # Writing.

    def write(self, *pieces: bytes) -> None:
        """Writes to a closed connection are dropped. The reader gets the error."""
        if not self.transport.is_closing():
            self.transport.write(b"".join(filter(None, pieces)))  # a lone piece is not copied

    async def drain(self) -> None:
        if not self._writable.is_set():
            await self._writable.wait()

    async def flush(self) -> None:
        """Waits until the kernel has all that was written."""
        if self.transport.get_write_buffer_size() and not self.transport.is_closing():
            self.transport.set_write_buffer_limits(0)
            await self.drain()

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
        except StreamError as error:
            self.failure = error
        self._wake_the_reader()

    def eof_received(self) -> None:
        """A half-close counts as a disconnect. Abort if output is pending, or the transport would wait to flush it."""
        if self.transport.get_write_buffer_size():
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._parser.close(in_order=not (error or self.failure))
        self.failure = self.failure or StreamError("the connection closed")
        self._writable.set()
        self._wake_the_reader()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()


class Client(Connection):
    """A connection from a client. One task serves it, and is cancelled when the client disconnects."""

    task: asyncio.Task[None]

    _parser: RequestParser

    def __init__(self, serve: Callable[["Client"], asyncio.Task[None]], handover: Handover | None = None) -> None:
        super().__init__(RequestParser())
        self.is_shutting_down = False
        """It is closed after the request in flight."""
        self.is_detached = False
        self.signer = handover.signer if handover else None
        self._serve = serve
        self._received = handover.received if handover else b""

    async def next_message(self) -> Message:
        parser = self._parser
        while not parser.messages:
            await self.arrival()
        parser.forget_before(request := parser.messages.popleft())
        return request

    def take(self, message: Message) -> list[bytes]:
        self._parser.forget_before(None)
        return Connection.take(self, message)

    def detach(self) -> tuple[bytes, socket.socket]:
        """Gives the connection up, with all that was read from the first request that has not been passed to `take`.

        Flush it first. Raises StreamError if it has failed, since what came after that is lost, or else OSError.
        """
        if self.failure or self.transport.is_closing():
            raise self.failure or StreamError("the connection closed")
        connection, self.is_detached = self.duplicate(), True
        self.transport.abort()
        return self._parser.unserved(), connection

    def close_if_idle(self) -> None:
        if self.idle_since is not None and self._parser.is_empty():
            self.transport.close()
            if not self.transport.get_write_buffer_size():  # or TLS would wait for the client to answer
                self.transport.abort()

    def reset(self) -> None:
        """Closes with a TCP reset, which no client mistakes for the end of a body."""
        if not self.transport.is_closing():
            with suppress(OSError):  # under TLS, the socket is gone before the transport says so
                connection = self.transport.get_extra_info("socket")
                reset_on_close(connection)
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.task = self._serve(self)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if self._received:
            received, self._received = self._received, b""
            self.data_received(received)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self.task.cancel()  # or a silent stream would be held for ever


class Upstream(Connection):
    """A connection to a guest, another node or the API."""

    def __init__(self) -> None:
        super().__init__(ReplyParser())

    @contextmanager
    def bypassed(self) -> Iterator[int]:
        """The block reads the rest of the arriving body, whose size it is given, from a `duplicate`."""
        self.transport.pause_reading()
        yield self._parser.body_bytes_left
        self._parser.skip_body()
        self.transport.resume_reading()

    def is_reusable(self) -> bool:
        """Whether it is open, and has sent no bytes that could be mistaken for the reply to a later request."""
        return self._parser.is_empty() and not (self.failure or self.transport.is_closing())
