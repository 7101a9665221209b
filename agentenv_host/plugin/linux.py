"""The system calls that Python 3.11 lacks. Each raises OSError."""

import ctypes
import errno
import os
import re
from pathlib import Path

MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_BIND = 0x1000
CLONE_NEWNET = 0x40000000
_MNT_DETACH = 0x2
_PUNCH_HOLE_KEEPING_SIZE = 0x3

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, path: Path | None = None) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), path and str(path))


def mount(source: str, target: Path, filesystem: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (os.fsencode(source), bytes(target), filesystem.encode(), ctypes.c_ulong(flags))
    _check(_libc.mount(*arguments, options.encode()), target)


def unmount(target: Path, *, lazily: bool = True) -> None:
    """Detach what is mounted at `target`, if anything is. Unless `lazily`, a mount in use is EBUSY."""
    failed = _libc.umount2(bytes(target), _MNT_DETACH if lazily else 0)
    if failed and ctypes.get_errno() not in (errno.EINVAL, errno.ENOENT):
        _check(-1, target)


def unshare(flags: int) -> None:
    """Affects the calling thread alone."""
    _check(_libc.unshare(flags))


def setns(fd: int, flags: int) -> None:
    """Affects the calling thread alone."""
    _check(_libc.setns(fd, flags))


def punch_hole(fd: int, offset: int, length: int) -> None:
    _check(_libc.fallocate(fd, _PUNCH_HOLE_KEEPING_SIZE, ctypes.c_int64(offset), ctypes.c_int64(length)))


def kernel_version(release: str | None = None) -> tuple[int, ...]:
    """Of the running kernel by default: (6, 12, 9) for "6.12.9+deb13-amd64"."""
    numbers = re.match(r"[\d.]*\d", release or os.uname().release)
    return tuple(int(part) for part in numbers[0].split(".")) if numbers else ()
