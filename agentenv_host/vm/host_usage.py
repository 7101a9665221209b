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
    memory, disk = _sizes("/proc/meminfo"), shutil.disk_usage(home)
    return HostReading(memory["MemTotal"], memory["MemAvailable"], disk.total, disk.free)


def private_bytes(pid: int) -> int:
    """Its anonymous pages and page tables. The kernel keeps these counts, so they are cheap."""
    sizes = _sizes_while_alive(f"/proc/{pid}/status")
    return sum(sizes.get(name, 0) for name in ("RssAnon", "VmSwap", "VmPTE"))


def shared_bytes(pids: Iterable[int]) -> int:
    """The pages of files that they map, each counted once. This walks their page tables."""
    return sum(_sizes_while_alive(f"/proc/{pid}/smaps_rollup").get("Pss_File", 0) for pid in pids)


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


def _sizes_while_alive(path: str) -> dict[str, int]:
    try:
        return _sizes(path)
    except (FileNotFoundError, ProcessLookupError):
        return {}


def _sizes(path: str) -> dict[str, int]:
    with open(path, errors="replace") as file:
        return {name: int(kib) << 10 for name, kib in re.findall(r"(?m)^(\w+):\s+(\d+) kB$", file.read())}
