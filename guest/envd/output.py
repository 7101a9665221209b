"""A command's output on its way to any number of readers, in bounded memory.

- With readers attached nothing is lost: the command is held back to the pace of the slowest.
- A reader that keeps another waiting for `STALL_S` is cut off, and told so.
- With no reader the command runs freely, and its latest `BUFFER_BYTES` wait for the next one.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .errors import Code, RequestError

BUFFER_BYTES = 1024 * 1024
CHUNK_BYTES = 48_000  # In base64, and wrapped in an event, this is still under 64 KiB.
STALL_S = 2.0

# Roughly what Python spends on a chunk. Counting it bounds memory even when every chunk is one byte.
_CHUNK_OVERHEAD_BYTES = 128


@dataclass(frozen=True, slots=True)
class Chunk:
    channel: bytes
    data: bytearray


@dataclass(eq=False, slots=True)
class Reader:
    position: int
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class Output:
    """Positions count chunks from the start of the output."""

    def __init__(self, set_flowing: Callable[[bool], None]) -> None:
        self._set_flowing = set_flowing
        self._chunks: deque[Chunk] = deque()
        self._size_bytes = 0
        self._oldest = 0
        self._unseen = 0  # The first chunk that no reader has had.
        self._readers: set[Reader] = set()
        self._stall: asyncio.TimerHandle | None = None
        self._closed = False

    def append(self, channel: bytes, data: bytes) -> None:
        last = self._chunks[-1] if self._unseen < self._end else None
        if last and last.channel == channel and len(last.data) + len(data) <= CHUNK_BYTES:
            last.data.extend(data)
        else:
            self._chunks.append(Chunk(channel, bytearray(data)))
            self._size_bytes += _CHUNK_OVERHEAD_BYTES
        self._size_bytes += len(data)
        self._wake_readers()
        self._settle()

    def close(self) -> None:
        self._closed = True
        self._wake_readers()
        self._settle()

    @contextmanager
    def attach(self) -> Iterator[Reader]:
        reader = Reader(self._unseen)
        self._readers.add(reader)
        self._settle()
        try:
            yield reader
        finally:
            self._readers.discard(reader)
            self._settle()

    async def read(self, reader: Reader) -> Chunk | None:
        """The reader's next chunk, or None at the end of the output."""
        if reader not in self._readers:
            raise RequestError(
                Code.DATA_LOSS, "this stream stalled while another was waiting for output; connect again"
            )
        while reader.position == self._end:
            if self._closed:
                return None
            reader.wake.clear()
            await reader.wake.wait()
        chunk = self._chunks[reader.position - self._oldest]
        reader.position += 1
        self._unseen = max(self._unseen, reader.position)
        self._settle()
        return chunk

    @property
    def unclaimed_bytes(self) -> int:
        """The size of the output that is buffered while no reader is attached."""
        return 0 if self._readers else self._size_bytes

    @property
    def _end(self) -> int:
        return self._oldest + len(self._chunks)

    def _wake_readers(self) -> None:
        for reader in self._readers:
            reader.wake.set()

    def _settle(self) -> None:
        """Apply the rules at the top of this file after any change."""
        needed = min((reader.position for reader in self._readers), default=self._unseen)
        while self._oldest < needed or (not self._readers and self._size_bytes > BUFFER_BYTES):
            self._size_bytes -= len(self._chunks.popleft().data) + _CHUNK_OVERHEAD_BYTES
            self._oldest += 1
        self._unseen = max(self._unseen, self._oldest)

        full = bool(self._readers) and self._size_bytes >= BUFFER_BYTES and not self._closed
        self._set_flowing(not full)

        starving = full and any(reader.position == self._end for reader in self._readers)
        if starving and self._stall is None:
            self._stall = asyncio.get_running_loop().call_later(STALL_S, self._cut_off_slowest)
        elif not starving and self._stall is not None:
            self._stall.cancel()
            self._stall = None

    def _cut_off_slowest(self) -> None:
        self._stall = None
        self._readers = {reader for reader in self._readers if reader.position > self._oldest}
        self._settle()
