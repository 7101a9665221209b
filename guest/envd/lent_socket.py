"""A connection in the hands of a request's thread, so that a large transfer need not visit the event loop."""

import asyncio
import errno
import os
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from .http_server import Exchange
from .http_wire import SizedBody
from .worker import Worker

BLOCK_BYTES = 256 * 1024


class _Disconnected(Exception):
    """Not an OSError, so that it cannot be mistaken for a failure of the file."""


async def lend(exchange: Exchange, worker: Worker, transfer: Callable[["LentSocket"], None]) -> None:
    """Runs `transfer` in the worker. As elsewhere, the handler is cancelled if the client goes away."""
    connection = exchange.connection
    await connection.flush()
    duplicate: socket.socket = connection.transport.get_extra_info("socket").dup()
    worker.on_exit(duplicate.close)
    connection.transport.pause_reading()
    try:
        await worker.run(transfer, LentSocket(duplicate, exchange))
    except _Disconnected:
        connection.reset()
        raise asyncio.CancelledError from None
    except asyncio.CancelledError:
        with suppress(OSError):
            duplicate.shutdown(socket.SHUT_RD)  # wakes the thread, and sends nothing
        raise
    finally:
        connection.transport.resume_reading()


class LentSocket:
    """Every call blocks."""

    def __init__(self, duplicate: socket.socket, exchange: Exchange) -> None:
        self._socket = duplicate
        self._body = exchange.body
        self._take_buffered = exchange.take_buffered
        self._buffer = exchange.connection.buffer

    def body(self) -> Iterator[bytes | memoryview]:
        """The rest of the request's body. A piece is valid until the next is asked for."""
        scratch = memoryview(bytearray(BLOCK_BYTES))
        while True:
            if self._buffer and (data := self._take_buffered()):
                yield data
            if self._body.done:
                return
            if content := self._body.content_ahead:
                yield self._receive_content(content, scratch)
            else:
                self._buffer += scratch[: self._receive(scratch[:256])]  # the line between two chunks

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(select.POLLOUT, partial(self._socket.send, rest)) :]

    def send_file(self, fd: int, offset: int, end: int) -> None:
        """Without copying, where its filesystem can do that. If the file has shrunk, the connection is reset."""
        while offset < end:
            move = partial(os.sendfile, self._socket.fileno(), fd, offset, end - offset)
            try:
                offset += self._when_ready(select.POLLOUT, move)
            except OSError:
                if not (block := os.pread(fd, min(end - offset, BLOCK_BYTES), offset)):
                    raise _Disconnected from None
                self.send(block)
                offset += len(block)

    def _receive_content(self, content: SizedBody, scratch: memoryview) -> memoryview:
        size = self._receive(scratch[: content.left_bytes])
        content.left_bytes -= size
        return scratch[:size]

    def _receive(self, into: memoryview) -> int:
        return self._when_ready(select.POLLIN, partial(self._socket.recv_into, into))

    def _when_ready(self, event: int, move: Callable[[], int]) -> int:
        """Returns how many bytes `move` has moved, which is never none."""
        while True:
            try:
                if size := move():
                    return size
            except BlockingIOError:
                waiting = select.poll()
                waiting.register(self._socket, event | select.POLLRDHUP)
                if waiting.poll()[0][1] & event:
                    continue
            except OSError as error:
                if error.errno == errno.EINVAL:  # sendfile's refusal of the file
                    raise
            raise _Disconnected
