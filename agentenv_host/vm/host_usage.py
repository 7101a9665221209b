"""Reads the memory, disk and processor time that the host and its VMMs use. Every call blocks."""

import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class HostReading:
    """In bytes."""

    memory_total: int
    memory_available: int
    disk_total: int
    disk_free: int


def read_host(home: Path) -> HostReading:
    (total, available), disk = _sizes("/proc/meminfo", b"MemTotal|MemAvailable"), shutil.disk_usage(home)
    return HostReading(total, available, disk.total, disk.free)


def private_bytes(pid: int) -> int:
    """Its anonymous pages and page tables. The kernel keeps these counts, so they are cheap."""
    return _sum_while_alive(f"/proc/{pid}/status", b"RssAnon|VmSwap|VmPTE")


def shared_bytes(pids: Iterable[int]) -> int:
    """The pages of files that they map, each counted once. This walks their page tables."""
    return sum(_sum_while_alive(f"/proc/{pid}/smaps_rollup", b"Pss_File") for pid in pids)


def cpu_seconds(pid: int) -> float:
    try:
        return time.clock_gettime(~pid << 3 | 2)  # the id of a process's own clock, as clock_getcpuclockid(3) gives it
    except OSError:
        return 0


def folder_bytes(folder: Path) -> int:
    """As `du` counts them."""
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                blocks[status.st_ino] = status.st_blocks
    return sum(blocks.values()) * 512


def _sum_while_alive(path: str, names: bytes) -> int:
    try:
        return sum(_sizes(path, names))
    except (FileNotFoundError, ProcessLookupError):
        return 0


def _sizes(path: str, names: bytes) -> list[int]:
    """In the file's order. `names` is a pattern."""
    with open(path, "rb", buffering=0) as file:
        return [int(kib) << 10 for kib in re.findall(rb"(?m)^(?:%b):\s+(\d+) kB$" % names, file.read(1 << 16))]
