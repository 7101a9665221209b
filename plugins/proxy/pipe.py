"""An in-memory transport between two asyncio protocols. It needs no descriptor and no system call."""

import asyncio
from typing import Any


def join(near: asyncio.Protocol, far: asyncio.Protocol, origin: asyncio.BaseTransport) -> None:
    """Connects the two protocols. Both see the addresses and TLS state of `origin`."""
    near_end, far_end = _End(near, origin), _End(far, origin)
    near_end.other, far_end.other = far_end, near_end
    near.connection_made(near_end)
    far.connection_made(far_end)


class _End(asyncio.Transport):
    """Unbuffered: a write is delivered at once, and pausing the reader pauses the writer."""

    other: "_End"

    def __init__(self, protocol: asyncio.Protocol, origin: asyncio.BaseTransport) -> None:
        self._protocol = protocol
        self._origin = origin
        self._is_reading = True
        self._is_closed = False

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._origin.get_extra_info(name, default)

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if not self._is_closed:
            self.other._protocol.data_received(bytes(data))

    def pause_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self.other._protocol.pause_writing()

    def resume_reading(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self.other._protocol.resume_writing()

    def can_write_eof(self) -> bool:
        return False

    def is_closing(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        if not self._is_closed:
            for end in (self, self.other):
                end._is_closed = True
                asyncio.get_running_loop().call_soon(end._protocol.connection_lost, None)

    def abort(self) -> None:
        self.close()
