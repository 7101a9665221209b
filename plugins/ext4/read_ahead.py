"""A stream that another thread produces, a little ahead of its reader."""

import io
import queue
import threading
from collections.abc import Iterable
from typing import Any

QUEUED_CHUNKS = 16


class ReadAhead(io.RawIOBase):
    """An error in making a chunk is raised where that chunk would have been read. The thread ends with the process."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._queue = queue.Queue[bytes | Exception | None](QUEUED_CHUNKS)
        self._rest = memoryview(b"")
        self._ended = False
        threading.Thread(target=self._produce, args=[chunks], daemon=True).start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (self._rest or self._ended):
            item = self._queue.get()
            self._ended = not isinstance(item, bytes)
            if isinstance(item, Exception):
                raise item
            self._rest = memoryview(item or b"")
        length = min(len(buffer), len(self._rest))
        buffer[:length], self._rest = self._rest[:length], self._rest[length:]
        return length

    def _produce(self, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                self._queue.put(chunk)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)
