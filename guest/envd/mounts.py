"""The mount system calls, which Python lacks. Each raises OSError."""

import ctypes
import os

# From <linux/mount.h>.
READ_ONLY, REMOUNT, BIND, MOVE = 0x1, 0x20, 0x1000, 0x2000

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, flags: int, options: str = "") -> None:
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), b"ext4", ctypes.c_ulong(flags), options.encode()))


def unmount(target: str) -> None:
    _check(_libc.umount(os.fsencode(target)))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
