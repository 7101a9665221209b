"""envd's ends of a command's pipes or terminal."""

import asyncio
import errno
import fcntl
import os
import struct
import termios
from collections.abc import Callable

from . import terminal
from .errors import Code, RequestError
from .output import CHUNK_BYTES


class OutputPipe:
    """Hands what the command writes to `deliver`, and closes itself once every writer has."""

    def __init__(self, fd: int, deliver: Callable[[bytes], None]) -> None:
        self._fd: int | None = fd
        self._deliver: Callable[[bytes], None] | None = deliver
        self._flowing = False
        self.set_flowing(True)

    def set_flowing(self, flowing: bool) -> None:
        if self._fd is None or flowing == self._flowing:
            return
        self._flowing = flowing
        if flowing:
            asyncio.get_running_loop().add_reader(self._fd, self._read, self._fd)
        else:
            asyncio.get_running_loop().remove_reader(self._fd)

    def finish(self) -> None:
        """Deliver what the pipe holds now, and discard whatever follows.

        Children left in the background may hold it open for ever, and closing it would kill them by SIGPIPE.
        """
        left_bytes = 0 if self._fd is None else _most_held_bytes(self._fd)
        while left_bytes > 0 and self._fd is not None and (read_bytes := self._read(self._fd)):
            left_bytes -= read_bytes
        self._deliver = None

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EIO:  # A terminal's way to end.
                raise
            data = b""
        if not data:
            self.set_flowing(False)
            self._fd = None
            os.close(fd)
        elif self._deliver is not None:
            self._deliver(data)
        return len(data)


def _most_held_bytes(fd: int) -> int:
    if os.isatty(fd):
        # It would count only what has already passed its line discipline.
        return terminal.CAPACITY_BYTES
    return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])


class InputPipe:
    """A command's standard input. Writes go in whole and in order, as fast as the command reads."""

    def __init__(self, fd: int | None) -> None:
        self._fd = fd
        self._turn = asyncio.Lock()
        self._writable = asyncio.Event()

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        async with self._turn:
            while self._fd is not None:
                try:
                    rest = rest[os.write(self._fd, rest) :]
                except BlockingIOError:
                    await self._wait_until_writable(self._fd)
                except BrokenPipeError:
                    self.close_now()
                if not rest and self._fd is not None:
                    return
        raise RequestError(Code.FAILED_PRECONDITION, "the command's stdin is closed, or it was started without stdin")

    async def close(self) -> None:
        """Close once the writes that came first are done."""
        async with self._turn:
            self.close_now()

    def close_now(self) -> None:
        if self._fd is not None:
            asyncio.get_running_loop().remove_writer(self._fd)
            os.close(self._fd)
            self._fd = None
            self._writable.set()

    async def _wait_until_writable(self, fd: int) -> None:
        loop = asyncio.get_running_loop()
        self._writable.clear()
        loop.add_writer(fd, self._writable.set)
        try:
            await self._writable.wait()
        finally:
            # After a close the number may already belong to something else.
            if self._fd is not None:
                loop.remove_writer(fd)
