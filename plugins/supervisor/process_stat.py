"""What /proc/PID/stat says of a process."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class ProcessStat:
    pid: int
    is_zombie: bool
    started_s: float
    """Since the host booted."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """That file, or a copy. Raises ValueError for an empty one."""
        text = path.read_bytes()
        pid, fields = int(text.partition(b" ")[0]), text.rpartition(b")")[2].split()  # its name may hold anything
        return cls(pid, fields[0] == b"Z", int(fields[19]) / _TICKS_PER_S)

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls.read(Path(f"/proc/{pid}/stat"))
