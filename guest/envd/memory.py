"""Memory statistics and page cache reclaim, for the balloon controller on the host. Every call blocks."""

import errno
import os
import resource

_REPORTING_ORDER = 9
"""Free page reporting passes over blocks of less than 2 MiB."""


def describe() -> dict[str, int]:
    """In bytes."""
    page = resource.getpagesize()
    sizes = {row[0]: int(row[1]) * 1024 for row in _rows("/proc/meminfo")}
    events = {name: int(count) for name, count in _rows("/proc/vmstat")}
    blocks = (row[4:][:_REPORTING_ORDER] for row in _rows("/proc/buddyinfo"))
    return {
        "total": sizes[b"MemTotal:"],
        "free": sizes[b"MemFree:"],
        "available": sizes[b"MemAvailable:"],
        "scattered": sum(int(count) * page << order for counts in blocks for order, count in enumerate(counts)),
        "cache": sizes[b"Active(file):"] + sizes[b"Inactive(file):"] + sizes[b"SReclaimable:"],
        "cold_cache": sizes[b"Inactive(file):"],
        "ballooned": (events.get(b"balloon_inflate", 0) - events.get(b"balloon_deflate", 0)) * page,
    }


def drop_cache(size_bytes: int) -> None:
    """Unlike drop_caches, this takes the coldest first, and spares what envd's cgroup protects."""
    os.sync()
    try:
        with open("/sys/fs/cgroup/memory.reclaim", "wb", buffering=0) as file:
            file.write(b"%d" % size_bytes)
    except OSError as error:
        if error.errno != errno.EAGAIN:  # it found less
            raise


def _rows(path: str) -> list[list[bytes]]:
    with open(path, "rb") as file:
        return [line.split() for line in file]
