"""The kernel's inotify interface, which the standard library lacks."""

import ctypes
import fcntl
import os
import struct
import termios
from collections.abc import Iterator
from typing import NamedTuple

# From <linux/inotify.h>.
MODIFY = 0x2
ATTRIB = 0x4
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
DELETE_SELF = 0x400
MOVE_SELF = 0x800
Q_OVERFLOW = 0x4000
IGNORED = 0x8000
ONLYDIR = 0x0100_0000
DONT_FOLLOW = 0x0200_0000
EXCL_UNLINK = 0x0400_0000
ISDIR = 0x4000_0000

_HEADER = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


class Event(NamedTuple):
    watch: int
    mask: int
    name: str  # Empty if the event concerns the watched directory itself.


class Inotify:
    def __init__(self) -> None:
        self.fd = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def add(self, path: str, mask: int) -> int:
        """The same directory always gets the same number, under whatever name."""
        return _checked(_libc.inotify_add_watch(self.fd, os.fsencode(path), ctypes.c_uint32(mask)))

    def discard(self, watch: int) -> None:
        # It can fail only because the kernel has already dropped the watch.
        _libc.inotify_rm_watch(self.fd, watch)

    def read(self) -> Iterator[Event]:
        """The events that are queued now."""
        (queued_bytes,) = struct.unpack("i", fcntl.ioctl(self.fd, termios.FIONREAD, bytes(4)))
        data = os.read(self.fd, queued_bytes) if queued_bytes else b""
        offset = 0
        while offset < len(data):
            watch, mask, _, name_bytes = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + name_bytes
            yield Event(watch, mask, os.fsdecode(data[offset - name_bytes : offset].rstrip(b"\0")))

    def close(self) -> None:
        os.close(self.fd)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
