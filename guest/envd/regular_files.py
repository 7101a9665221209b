"""Opening a path at which the workload may have put anything."""

import errno
import os
import stat
from contextlib import suppress


def open_regular(path: str, flags: int) -> int:
    """Like `os.open`, but refuse directories, FIFOs and devices, which could block or never end."""
    # Look first, because merely opening a FIFO or a device has effects.
    with suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
