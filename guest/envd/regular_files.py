"""Opening a path at which the workload may have put anything."""

import errno
import os
import stat


def open_regular(path: str, flags: int) -> int:
    """Like `os.open`, but refuse directories, FIFOs and devices, which could block or never end."""
    # Look first, because merely opening a FIFO or a device has effects.
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = stat.S_IFREG
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)


def read_rest(fd: int) -> bytes:
    """For small files, which take less time to read than a file object takes to make."""
    pieces = []
    while piece := os.read(fd, 16384):
        pieces.append(piece)
    return b"".join(pieces)
