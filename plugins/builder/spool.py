"""A bounded buffer on disk, between a download and its slower reader."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentenv_host.plugin.errors import HostError, host_failure

CHUNK_BYTES = 1 << 20


class Spool:
    """A thread of its own copies `source` into a ring in a nameless file, and waits while that is full. Calls block."""

    def __init__(self, source: Iterable[bytes], folder: Path, capacity_bytes: int) -> None:
        with host_failure("store a download"):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._capacity_bytes = capacity_bytes
        self._changed = threading.Condition()
        """Guards the file and all that follows."""
        self._written_bytes = self._read_bytes = 0
        self._ended = False
        self._error: Exception | None = None
        threading.Thread(target=self._fill, args=[source], daemon=True).start()

    def chunks(self) -> Iterator[bytes]:
        """For one reader. An error of the source comes after the bytes that came before it."""
        while chunk := self._take():
            yield chunk
        if self._error:
            raise self._error

    def close(self) -> None:
        """The file goes at once, and the source is dropped when it next gives a chunk."""
        with self._changed:
            self._file.close()
            self._changed.notify_all()

    def _fill(self, source: Iterable[bytes]) -> None:
        failure = None
        try:
            for chunk in source:
                rest = memoryview(chunk)
                while rest:
                    rest = rest[self._put(rest) :]
        except Exception as error:
            failure = error
        del source  # or the error's traceback would keep its connection open
        with self._changed:
            self._ended, self._error = True, failure
            self._changed.notify_all()

    def _put(self, data: memoryview) -> int:
        """Returns how much of it there was room for."""
        with self._changed, host_failure("store a download"):
            self._changed.wait_for(lambda: self._file.closed or self._held_bytes() < self._capacity_bytes)
            offset = self._written_bytes % self._capacity_bytes
            room_bytes = self._capacity_bytes - max(offset, self._held_bytes())
            self._written_bytes += (count := os.pwrite(self._descriptor(), data[:room_bytes], offset))
            self._changed.notify_all()
            return count

    def _take(self) -> bytes:
        with self._changed, host_failure("read a download"):
            self._changed.wait_for(lambda: self._file.closed or self._ended or self._held_bytes())
            offset = self._read_bytes % self._capacity_bytes
            length = min(self._held_bytes(), self._capacity_bytes - offset, CHUNK_BYTES)
            self._read_bytes += len(chunk := os.pread(self._descriptor(), length, offset))
            self._changed.notify_all()
            return chunk

    def _held_bytes(self) -> int:
        return self._written_bytes - self._read_bytes

    def _descriptor(self) -> int:
        if self._file.closed:
            raise HostError("the download was cancelled")
        return self._file.fileno()
