"""The system calls that Python 3.11 lacks. Each raises OSError."""

import ctypes
import errno
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_BIND = 0x1000
CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWNET = 0x40000000
_MNT_DETACH = 0x2
_PUNCH_HOLE_KEEPING_SIZE = 0x3
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # on every architecture
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 0x1, 0x4
_MOUNT_ATTR_RDONLY, _MS_PRIVATE = 0x1, 0x40000
_IOV_MAX = 1024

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


@contextmanager
def detached_bind(source: Path, *, writable: bool) -> Iterator[int]:
    """A descriptor of a bind mount that is in no mount namespace yet."""
    fd = _libc.syscall(_OPEN_TREE, _AT_FDCWD, bytes(source), _OPEN_TREE_CLONE | os.O_CLOEXEC)
    _check(min(fd, 0), source)
    try:
        change = struct.pack("4Q", 0 if writable else _MOUNT_ATTR_RDONLY, 0, _MS_PRIVATE, 0)
        _check(_libc.syscall(_MOUNT_SETATTR, fd, b"", _AT_EMPTY_PATH, change, ctypes.c_size_t(len(change))), source)
        yield fd
    finally:
        os.close(fd)


def attach_mount(fd: int, folder_fd: int, target: Path) -> None:
    """Put a detached mount at `target` under the folder, which is in the calling thread's mount namespace."""
    _check(_libc.syscall(_MOVE_MOUNT, fd, b"", folder_fd, bytes(target), _MOVE_MOUNT_F_EMPTY_PATH), target)


def unshare(flags: int) -> None:
    """Affects the calling thread alone."""
    _check(_libc.unshare(flags))


def setns(fd: int, flags: int) -> None:
    """Affects the calling thread alone."""
    _check(_libc.setns(fd, flags))


def punch_hole(fd: int, offset: int, length: int) -> None:
    _check(_libc.fallocate(fd, _PUNCH_HOLE_KEEPING_SIZE, ctypes.c_int64(offset), ctypes.c_int64(length)))


def write_process_memory(pid: int, addresses: Sequence[range], data: bytes | bytearray) -> None:
    """Spreads `data`, of under 2 GiB, over those addresses of another process."""
    if sum(map(len, addresses)) != len(data):
        raise OSError(errno.EFAULT, "the process lacks a place for some of the data")
    buffer = (ctypes.c_char * len(data)).from_buffer(data if isinstance(data, bytearray) else bytearray(data))
    source = ctypes.addressof(buffer)
    for first in range(0, len(addresses), _IOV_MAX):
        batch = addresses[first : first + _IOV_MAX]
        local = struct.pack("PN", source, length := sum(map(len, batch)))
        remote = b"".join(struct.pack("PN", each.start, len(each)) for each in batch)
        one, count, flags = map(ctypes.c_ulong, (1, len(batch), 0))
        _check(min(written := _libc.process_vm_writev(pid, local, one, remote, count, flags), 0))
        if written < length:
            raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
        source += length


def kernel_version(release: str | None = None) -> tuple[int, ...]:
    """Of the running kernel by default: (6, 12, 9) for "6.12.9+deb13-amd64"."""
    numbers = re.match(r"[\d.]*\d", release or os.uname().release)
    return tuple(int(part) for part in numbers[0].split(".")) if numbers else ()
