"""The guest's resource usage."""

import os
from typing import NamedTuple

_HEAD_BYTES = 4096  # Both files have what is wanted near their start.


class CpuTicks(NamedTuple):
    busy: int
    total: int


class Metrics:
    def __init__(self) -> None:
        # Held open, so that a restore does not depend on what the workload has done to /proc.
        self._stat = os.open("/proc/stat", os.O_RDONLY)
        self._meminfo = os.open("/proc/meminfo", os.O_RDONLY)
        self.start_interval()

    def start_interval(self) -> None:
        """Parses nothing, since every greeting calls it."""
        self._stat_text = os.pread(self._stat, _HEAD_BYTES, 0)

    def sample(self) -> dict[str, float]:
        """CPU use is over the interval that this call ends."""
        before = _ticks_in(self._stat_text)
        self.start_interval()
        after = _ticks_in(self._stat_text)
        busy, total = after.busy - before.busy, after.total - before.total
        rows = map(bytes.split, os.pread(self._meminfo, _HEAD_BYTES, 0).splitlines())
        memory = {row[0]: int(row[1]) * 1024 for row in rows if row[-1] == b"kB"}
        disk = os.statvfs("/")
        return {
            "cpuCount": os.cpu_count() or 1,
            # The kernel's count of idle time can step back.
            "cpuUsedPct": round(100 * busy / max(total, busy, 1), 2),
            "memUsed": memory[b"MemTotal:"] - memory[b"MemAvailable:"],
            "memTotal": memory[b"MemTotal:"],
            "memCache": memory[b"Cached:"],
            "diskUsed": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            "diskTotal": disk.f_blocks * disk.f_frsize,
        }


def _ticks_in(stat: bytes) -> CpuTicks:
    user, nice, system, idle, iowait, irq, softirq, steal = map(int, stat.split(maxsplit=9)[1:9])
    busy = user + nice + system + irq + softirq
    return CpuTicks(busy, busy + idle + iowait + steal)
