"""Finds the guest pages that QEMU has written, through /proc/PID/pagemap.

Guest memory is a private mapping, so a written page is anonymous rather than file-backed. That gives the changes since
the boot or restore, not since the last capture.
"""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO

PAGE_BYTES = 4096
_ENTRY_BYTES = 8
_CHUNK_BYTES = 1 << 20

# The top byte of a pagemap entry.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_IS_ANONYMOUS = bytes(bool(flags & (_PRESENT | _SWAPPED) and not flags & _FILE) for flags in range(256))


def anonymous_ranges(pagemap: bytes) -> Iterator[tuple[int, int]]:
    """The runs of anonymous pages, as start and end in bytes from the first entry's page."""
    for run in re.finditer(b"\x01+", pagemap[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_ANONYMOUS)):
        yield run.start() * PAGE_BYTES, run.end() * PAGE_BYTES


def copy_changed_pages(pid: int, address: int, size: int, target: BinaryIO) -> None:
    """Copies them into a sparse file of `size` bytes. The VM must be frozen."""
    target.truncate(size)
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        pagemap.seek(address // PAGE_BYTES * _ENTRY_BYTES)
        entries = pagemap.read(size // PAGE_BYTES * _ENTRY_BYTES)
        if len(entries) != size // PAGE_BYTES * _ENTRY_BYTES:
            raise ProcessLookupError("QEMU ended while its memory was being read")
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        for start, end in anonymous_ranges(entries):
            offset = start
            while offset < end:
                count = os.preadv(memory.fileno(), [buffer[: end - offset]], address + offset)
                if not count:
                    raise ProcessLookupError("QEMU ended while its memory was being read")
                offset += os.pwrite(target.fileno(), buffer[:count], offset)
