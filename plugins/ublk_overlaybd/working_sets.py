"""The pages that a guest touches as it wakes. They are read ahead for the next one whose memory image is not cached.

All snapshots that stem from one boot have their kernel and envd in the same places, so they share one record,
under the id of their lowest memory layer.
"""

import logging
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.vmm import MEMORY_IMAGE

log = logging.getLogger(__name__)

ValueT = TypeVar("ValueT")
Ranges = list[tuple[int, int]]
"""Each one's offset and length, in bytes."""

CACHED_FOR_S = 20
"""After its last start, an image is taken to be in the page cache for this long."""
MAX_RECORDS = 1024
MAX_BYTES = 64 << 20
_ENTRY_BYTES = 8
_ENTRIES_AT_ONCE = 1 << 17
_IS_PRESENT = bytes(top_byte >> 7 for top_byte in range(256))
_RUN = re.compile(rb"\x01(?:\x00{0,7}\x01)*")  # a small gap costs less to read than a request does


class WorkingSets:
    def __init__(self) -> None:
        self._by_boot: dict[str, Ranges] = {}
        self._started_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def prefetch(self, key: str, layers: Layers, image: Path) -> None:
        """Returns at once, so the reads run beside the VMM's start."""
        if not self._is_cached(key) and (ranges := self._by_boot.get(layers[0].id)):
            _in_background("read a memory image ahead", lambda: read_ahead(image, ranges))

    def record(self, key: str, layers: Layers, pid: int) -> None:
        """Call when the guest that the process has restored has been greeted."""

        def look() -> None:
            if ranges := touched_ranges(pid, MEMORY_IMAGE):
                with self._lock:
                    _remember(self._by_boot, layers[0].id, ranges)

        if not self._is_cached(key):
            _in_background("see which pages a guest has touched", look)
        _remember(self._started_at, key, time.monotonic())

    def _is_cached(self, key: str) -> bool:
        return time.monotonic() - self._started_at.get(key, -CACHED_FOR_S) < CACHED_FOR_S


def touched_ranges(pid: int, name: str) -> Ranges:
    """The first MAX_BYTES of what the process has mapped in, of the file whose path ends in `name`."""
    ranges, total = [], 0
    for offset, length in _mapped_ranges(pid, os.fsencode(name)):
        ranges.append((offset, length := min(length, MAX_BYTES - total)))
        if (total := total + length) == MAX_BYTES:
            break
    return ranges


def read_ahead(image: Path, ranges: Ranges) -> None:
    with image.open("rb", buffering=0) as file:
        for offset, length in ranges:
            for at in range(offset, offset + length, 128 << 10):  # the kernel heeds no more at once
                os.posix_fadvise(file.fileno(), at, min(offset + length - at, 128 << 10), os.POSIX_FADV_WILLNEED)


def _mapped_ranges(pid: int, name: bytes) -> Iterator[tuple[int, int]]:
    lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for span, _, offset, *_ in (line.split() for line in lines if line.endswith(name)):
            first, end = (int(address, 16) // mmap.PAGESIZE for address in span.split(b"-"))
            for page in range(first, end, _ENTRIES_AT_ONCE):
                count = min(end - page, _ENTRIES_AT_ONCE)
                entries = os.pread(pagemap.fileno(), count * _ENTRY_BYTES, page * _ENTRY_BYTES)
                for run in _RUN.finditer(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_PRESENT)):
                    yield int(offset, 16) + (page - first + run.start()) * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE


def _remember(table: dict[str, ValueT], key: str, value: ValueT) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > MAX_RECORDS:
        del table[next(iter(table))]


def _in_background(doing: str, work: Callable[[], None]) -> None:
    def attempt() -> None:
        try:
            work()
        except OSError as error:  # as when its sandbox has just been killed
            log.debug("cannot %s: %s", doing, error)

    threading.Thread(target=attempt, daemon=True).start()
