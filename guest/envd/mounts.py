"""The mount system calls, which Python lacks. Each raises OSError."""

import ctypes
import os

# From <linux/mount.h>.
READ_ONLY, REMOUNT, BIND, MOVE = 0x1, 0x20, 0x1000, 0x2000
NO_SETUID, RECURSIVE, PRIVATE = 0x2, 0x4000, 0x40000
DETACH = 0x2
# From <linux/sched.h>.
OWN_ROOT, NEW_MOUNTS, NEW_PIDS, NEW_NETWORK = 0x200, 0x20000, 0x20000000, 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, flags: int, options: str = "", kind: bytes = b"ext4") -> None:
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options.encode()))


def unmount(target: str, flags: int = 0) -> None:
    _check(_libc.umount2(os.fsencode(target), flags))


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
