"""The guest's ext4 disks: growing, mounting and checkpointing. Every call blocks."""

import ctypes
import errno
import fcntl
import os
import string
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .errors import explaining

ROOT_DISK = "/dev/vda"
FIRST_DRIVE = 2
"""After the root disk and the tools drive."""
MIN_GROWTH_BYTES = 8 << 20
"""A smaller gap is only rounding by mkfs."""

_STAGING = "/dev/.agentenv/mounting"
_SUPERBLOCK_AT = 1024
_SUPERBLOCK = struct.Struct("<4xI16xI308xI")  # the low half of the block count, the block size, the high half
# From <linux/ext4.h> and <linux/mount.h>.
_RESIZE_FS, _CHECKPOINT = 0x40086610, 0x4004662B
_READ_ONLY, _REMOUNT, _BIND = 0x1, 0x20, 0x1000
# Our disks read as zeros wherever nothing was written. Zeroing inode tables would only fill the upper layer.
_NO_ZEROING = "noinit_itable"

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True, slots=True)
class Drive:
    path: str
    read_only: bool
    folder: str
    """The subdirectory of the drive to mount. Empty for all of it."""


def set_up(drives: Sequence[Drive]) -> None:
    _fill_device(ROOT_DISK, "/")
    for letter, drive in zip(string.ascii_lowercase[FIRST_DRIVE:], drives, strict=False):
        device = f"/dev/vd{letter}"
        os.makedirs(_STAGING, exist_ok=True)
        if drive.read_only:
            # An image is checkpointed, so its journal holds nothing, though it is marked as in use.
            _mount(device, _STAGING, _READ_ONLY, "noload")
        else:
            _mount(device, _STAGING, 0, _NO_ZEROING)
            _fill_device(device, _STAGING)
        with explaining(f"mount the folder {drive.folder or '/'!r} of a drive at", drive.path):
            os.makedirs(drive.path, exist_ok=True)
            _mount(f"{_STAGING}/{drive.folder}", drive.path, _BIND, "")
        _check(_libc.umount(_STAGING.encode()), _STAGING)


def sync() -> None:
    """Also empties the root disk's journal, so that the disk can be mounted read-only."""
    os.sync()
    with _opened("/") as root:
        try:
            fcntl.ioctl(root, _CHECKPOINT, bytes(4))
        except OSError as error:
            if error.errno != errno.ENODEV:  # it has no journal
                raise


def _fill_device(device: str, mount_point: str) -> None:
    with _opened(device) as fd:
        low, block_shift, high = _SUPERBLOCK.unpack(os.pread(fd, _SUPERBLOCK.size, _SUPERBLOCK_AT))
        device_bytes, block_bytes = os.lseek(fd, 0, os.SEEK_END), 1024 << block_shift
    if device_bytes - (high << 32 | low) * block_bytes < MIN_GROWTH_BYTES:
        return
    # Unless it may zero the new inode tables later, the kernel does so now.
    _mount("", mount_point, _REMOUNT, "init_itable")
    with _opened(mount_point) as fd:
        fcntl.ioctl(fd, _RESIZE_FS, struct.pack("Q", device_bytes // block_bytes))
    _mount("", mount_point, _REMOUNT, _NO_ZEROING)


def _mount(source: str, target: str, flags: int, options: str) -> None:
    arguments = os.fsencode(source), os.fsencode(target), b"ext4", ctypes.c_ulong(flags), options.encode()
    _check(_libc.mount(*arguments), source.removeprefix(_STAGING) or target)


def _check(result: int, path: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)
