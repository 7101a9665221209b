"""Without systemd, only the kernel's log tells a kill for lack of memory from any other."""

import os
import re
from contextlib import suppress

_OOM_KILL = re.compile(rb"[0-7],\d+,(\d+),[^;]*;.*?Killed process (\d+) ")


def was_oom_killed(pid: int, started_s: float) -> bool:
    """`started_s` counts from the boot, and rules out an earlier process with the same pid. It blocks."""
    # The end of the log is an error too. So is a log that may not be read, as in a container.
    with suppress(BlockingIOError, PermissionError, FileNotFoundError):
        fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        try:
            while record := _next_record(fd):
                found = _OOM_KILL.match(record)
                if found and int(found[2]) == pid and int(found[1]) / 1e6 > started_s - 1:
                    return True
        finally:
            os.close(fd)
    return False


def _next_record(fd: int) -> bytes:
    while True:
        with suppress(BrokenPipeError):  # that one has been overwritten
            return os.read(fd, 8192)
