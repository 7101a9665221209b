"""Byte streams over bare sockets. They buffer nothing, so a slow end holds up only its own connection's other end."""

import asyncio
import socket
from contextlib import suppress

from anyio import BrokenResourceError, EndOfStream
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from agentenv_host.plugin.sockets import reset_on_close, until_readable, until_writable

READ_BYTES = 1 << 16
BROKEN = (OSError, EndOfStream, BrokenResourceError)


class SocketStream(ByteStream):
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._sending = asyncio.Lock()
        self.unread = b""
        """Is received first."""

    async def receive(self, max_bytes: int = READ_BYTES) -> bytes:
        data, self.unread = self.unread[:max_bytes], self.unread[max_bytes:]
        while not data:
            await until_readable(self._socket)  # even if it is, so that a fast peer cannot keep the loop to itself
            with suppress(BlockingIOError):
                if not (data := self._socket.recv(max_bytes)):
                    raise EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        async with self._sending:
            rest = memoryview(item)
            while rest:
                try:
                    rest = rest[self._socket.send(rest) :]
                except BlockingIOError:
                    await until_writable(self._socket)

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        """What has been sent still arrives."""
        reset_on_close(self._socket, False)
        self._socket.close()


async def receive_exactly(stream: ByteStream, count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += await stream.receive(count - len(data))
    return data


async def end_sending(stream: ByteStream) -> None:
    """TLS has no half-close that lets a reply follow, so that of the connection below stands for it."""
    while isinstance(stream, TLSStream):
        assert isinstance(stream.transport_stream, ByteStream)
        stream = stream.transport_stream
    await stream.send_eof()


async def pipe(one: ByteStream, other: ByteStream) -> None:
    """Until both have ended."""

    async def copy(source: ByteStream, sink: ByteStream) -> None:
        async for data in source:
            await sink.send(data)
        await end_sending(sink)

    async with asyncio.TaskGroup() as group:
        group.create_task(copy(one, other))
        group.create_task(copy(other, one))
