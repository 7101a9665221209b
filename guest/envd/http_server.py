"""A small HTTP/1.1 server: one task a connection, flow control both ways, and no timeouts.

When the client goes away, its handler is cancelled.
"""

from __future__ import annotations

import asyncio
import json
import socket
import struct
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import cast

from .errors import InvalidRequest, RequestError, for_client
from .http_wire import Head, body_of, take_head

READ_AHEAD_BYTES = 256 * 1024
MAX_MESSAGE_BYTES = 16 * 1024 * 1024
RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # A value for SO_LINGER.

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class Server:
    def __init__(self, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        self.handle = handle
        self.connections: set[Connection] = set()
        # One for all connections: asyncio would otherwise map and unmap this much for every read.
        self.scratch = memoryview(bytearray(READ_AHEAD_BYTES))

    def new_connection(self) -> Connection:
        return Connection(self)


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport
    _task: asyncio.Task[None]

    def __init__(self, server: Server) -> None:
        self._server = server
        self.buffer = bytearray()
        self._received = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        self._task = asyncio.create_task(self._serve())
        self._set_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._server.scratch

    def buffer_updated(self, nbytes: int) -> None:
        self.buffer += self._server.scratch[:nbytes]
        self._received.set()
        if len(self.buffer) >= READ_AHEAD_BYTES:
            self.transport.pause_reading()

    def eof_received(self) -> None:
        self._task.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def receive(self) -> None:
        """Wait for `buffer` to grow."""
        self._received.clear()
        self.transport.resume_reading()
        await self._received.wait()

    async def drain(self) -> None:
        if self.transport.is_closing():
            # Writes now vanish. Hold the handler here until its cancellation arrives.
            self._writable.clear()
        await self._writable.wait()

    async def flush(self) -> None:
        """Wait until the kernel has all that was written."""
        self.transport.set_write_buffer_limits(0)
        await self.drain()
        self.transport.set_write_buffer_limits()

    def reset(self) -> None:
        """End with a TCP reset, which leaves no socket retransmitting and cannot pass for a whole reply."""
        self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        self.transport.abort()
        self._task.cancel()

    def reset_others(self) -> None:
        for connection in self._server.connections - {self}:
            connection.reset()

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        self.transport.get_extra_info("socket").setsockopt(level, option, value)

    async def _serve(self) -> None:
        while await self._serve_request():
            await self.drain()
        # Closing with input unread would send a reset, which can overtake the reply. Let the client close.
        try:
            self.transport.write_eof()
        except OSError:
            self.transport.abort()
        while True:
            self.buffer.clear()
            await self.receive()

    async def _serve_request(self) -> bool:
        """Answer one request, and say whether another may follow it."""
        try:
            while (head := take_head(self.buffer)) is None:
                await self.receive()
            exchange = Exchange(self, head)
        except RequestError as error:
            body = _error_body(error)
            self.transport.write(_reply(error.code.status, "application/json", body, keep_alive=False))
            return False
        try:
            await self._server.handle(exchange)
        except Exception as error:
            exchange.fail(for_client(error))
        return await exchange.skip_body()


class Exchange:
    """One request and the reply to it."""

    def __init__(self, connection: Connection, head: Head) -> None:
        self.connection = connection
        self.head = head
        self.replying = False
        self.body = body_of(head)
        self._keep_alive = head.keep_alive
        self._owes_continue = not self.body.done and head.headers.get("expect", "").lower() == "100-continue"

    @property
    def peer_address(self) -> str:
        return cast(str, self.connection.transport.get_extra_info("peername")[0])

    @property
    def own_address(self) -> str:
        return cast(str, self.connection.transport.get_extra_info("sockname")[0])

    def ask_for_body(self) -> None:
        if self._owes_continue:
            self._owes_continue = False
            self.connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def read(self) -> bytes:
        """The next piece of the body; empty at its end."""
        self.ask_for_body()
        while not (data := self.take_buffered()) and not self.body.done:
            await self.connection.receive()
        return data

    def take_buffered(self) -> bytes:
        """What has arrived of the body."""
        try:
            return self.body.take(self.connection.buffer)
        except RequestError:
            self._keep_alive = False
            raise

    async def read_all(self) -> bytearray:
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > MAX_MESSAGE_BYTES:
                raise InvalidRequest(f"the request is larger than {MAX_MESSAGE_BYTES} bytes")
        return body

    async def skip_body(self) -> bool:
        """Discard what the handler left unread, and say whether the connection can be used again."""
        try:
            while self._keep_alive and await self.read():
                pass
        except RequestError:
            return False
        return self._keep_alive

    def reply(self, status: int, content_type: str, body: bytes) -> None:
        keep_alive = self._begin_reply()
        self.connection.transport.write(_reply(status, content_type, body, keep_alive))

    def reply_json(self, status: int, value: object) -> None:
        self.reply(status, "application/json", json.dumps(value).encode())

    def reply_no_content(self) -> None:
        keep_alive = self._begin_reply()
        self.connection.transport.write(_reply_head(204, "", keep_alive))

    def start_sized(self, content_type: str, size_bytes: int, data: bytes) -> None:
        """The handler sends the rest."""
        headers = f"Content-Type: {content_type}\r\nContent-Length: {size_bytes}\r\n"
        self.connection.transport.write(_reply_head(200, headers, self._begin_reply()) + data)

    def start_stream(self, content_type: str, data: bytes, encoding: str | None = None) -> None:
        headers = f"Content-Type: {content_type}\r\nTransfer-Encoding: chunked\r\n"
        if encoding:
            headers += f"Content-Encoding: {encoding}\r\n"
        keep_alive = self._begin_reply()
        self.connection.transport.write(_reply_head(200, headers, keep_alive) + chunk(data))

    def write(self, data: bytes) -> None:
        self.connection.transport.write(chunk(data))

    def end_stream(self, data: bytes) -> None:
        self.connection.transport.write(chunk(data) + b"0\r\n\r\n")

    def fail(self, error: RequestError) -> None:
        if self.replying:
            self._keep_alive = False
            self.connection.reset()
        else:
            self.reply(error.code.status, "application/json", _error_body(error))

    def _begin_reply(self) -> bool:
        """Mark the reply as begun, and say whether it may offer to keep the connection."""
        self.replying = True
        # A client that was never told to continue may or may not send its body, so nothing can follow it.
        self._keep_alive = self._keep_alive and not self._owes_continue
        return self._keep_alive


def _reply_head(status: int, headers: str, keep_alive: bool) -> bytes:
    closing = "" if keep_alive else "Connection: close\r\n"
    return f"{_STATUS_LINES[status]}{headers}{closing}\r\n".encode()


def _reply(status: int, content_type: str, body: bytes, keep_alive: bool) -> bytes:
    headers = f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n"
    return _reply_head(status, headers, keep_alive) + body


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def _error_body(error: RequestError) -> bytes:
    return json.dumps({"code": error.code.status, "message": error.message}).encode()
