"""The guest's ext4 disks: growing, mounting and checkpointing. Every call blocks."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from . import mounts
from .errors import InvalidRequest, explaining
from .switch_root import switch_root

ROOT_DISK = "/dev/vda"
FIRST_DRIVE = 2
"""After the root disk and the tools drive."""
MIN_GROWTH_BYTES = 8 << 20
"""Less is only what the filesystem's maker rounded off."""

_NEW_ROOT, _STAGING = "/sysroot", "/dev/.agentenv/mounting"
_DEVICES, _DRIVER, _BLOCK_DEVICE = "/sys/bus/virtio/devices", "/sys/bus/virtio/drivers/virtio_blk", b"0x0002"
_SECTORS_PER_MIB = 2048
_SUPERBLOCK_AT = 1024
# The low half of the block count, the block size, blocks in a group, the count's high half, groups in a flex group.
_SUPERBLOCK = struct.Struct("<4xI16xI4xI300xI32xB")
_BACKUP_BLOCKS = 4
"""About as many as a copy of the superblock and the descriptors takes at the start of a group."""
# From <linux/ext4.h>.
_RESIZE_FS, _CHECKPOINT = 0x40086610, 0x4004662B
# Our disks read as zeros wherever nothing was written. Zeroing inode tables would only fill the upper layer.
_NO_ZEROING = "noinit_itable"
# By default a thread reads every group's bitmap soon after a mount, which each sandbox would fetch and hold for itself.
_WRITABLE = f"{_NO_ZEROING},no_prefetch_block_bitmaps"


@dataclass(frozen=True, slots=True)
class Drive:
    number: int
    """Which of the machine's extra block devices it is, from 1."""
    path: str
    read_only: bool
    folder: str
    """The part of it that is shown. Empty for all."""


class Disks:
    """Made at boot, while envd is still in the initramfs."""

    def __init__(self) -> None:
        names = sorted(os.listdir(_DEVICES), key=lambda name: int(name.removeprefix("virtio")))
        self._devices = [name for name in names if _read(f"{_DEVICES}/{name}/device") == _BLOCK_DEVICE][FIRST_DRIVE:]
        self.has_root = False

    def set_up(self, root_mib: int, drives: Sequence[Drive]) -> None:
        """Mounts the root disk unless that has been done, grows it to fill its device, and mounts more drives."""
        # The kernel learns of a new size by an interrupt, and tells nobody. The host has the deadline.
        while int(_read("/sys/block/vda/size")) // _SECTORS_PER_MIB != root_mib:
            time.sleep(0.001)
        with _blaming("the root disk"):
            if self.has_root:
                _fill_device(ROOT_DISK, "/")
            else:
                os.mkdir(_NEW_ROOT)
                _mount_writable(ROOT_DISK, _NEW_ROOT)
                switch_root(_NEW_ROOT)
                self.has_root = True
        for drive in drives:
            self._mount_drive(drive)

    def _mount_drive(self, drive: Drive) -> None:
        name = self._devices[drive.number - 1]
        with _opened(f"{_DRIVER}/bind", os.O_WRONLY) as bind:
            os.write(bind, name.encode())
        device = f"/dev/{os.listdir(f'{_DEVICES}/{name}/block')[0]}"
        place = _STAGING if drive.folder else drive.path
        with explaining(f"mount the folder {drive.folder or '/'!r} of a drive at", drive.path):
            os.makedirs(place, exist_ok=True)
            with _blaming(f"the drive for {drive.path!r}"):
                if drive.read_only:
                    # An image is checkpointed, so its journal holds nothing, though it is marked as in use.
                    # Its superblock may be a rollout's, and ask for a panic at the first error.
                    mounts.mount(device, place, mounts.READ_ONLY, "noload,errors=continue")
                else:
                    _mount_writable(device, place)
            if drive.folder:
                os.makedirs(drive.path, exist_ok=True)
                mounts.mount(f"{_STAGING}/{drive.folder}", drive.path, mounts.BIND)
                mounts.unmount(_STAGING)


def sync() -> None:
    """Also empties the root disk's journal, so that the disk can be mounted read-only."""
    os.sync()
    with _opened("/") as root:
        try:
            fcntl.ioctl(root, _CHECKPOINT, bytes(4))
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.ENOTTY):  # it has no journal, or is the initramfs
                raise


def _mount_writable(device: str, mount_point: str) -> None:
    """Mounting and growing flush up to six times, each an fsync on the host, though nobody has written anything yet."""
    mounts.mount(device, mount_point, 0, f"{_WRITABLE},nobarrier")
    _fill_device(device, mount_point)
    mounts.mount("", mount_point, mounts.REMOUNT, "barrier")


def _fill_device(device: str, mount_point: str) -> None:
    with _opened(device) as fd:
        low, shift, group_blocks, high, flex_shift = _SUPERBLOCK.unpack(os.pread(fd, _SUPERBLOCK.size, _SUPERBLOCK_AT))
        block_bytes = 1024 << shift
        old_blocks, new_blocks = high << 32 | low, os.lseek(fd, 0, os.SEEK_END) // block_bytes
        if (new_blocks - old_blocks) * block_bytes < MIN_GROWTH_BYTES:
            return
        # The kernel reads both bitmaps of each new group, one request at a time. Those of a flex group lie together.
        first, flex_groups = -(-old_blocks // group_blocks), 1 << flex_shift
        for group in (
            first,
            *range(first - first % flex_groups + flex_groups, new_blocks // group_blocks, flex_groups),
        ):
            size_blocks = _BACKUP_BLOCKS + 2 * (flex_groups - group % flex_groups)
            os.posix_fadvise(fd, group * group_blocks * block_bytes, size_blocks * block_bytes, os.POSIX_FADV_WILLNEED)
    # Unless it may zero the new inode tables later, the kernel does so now.
    mounts.mount("", mount_point, mounts.REMOUNT, "init_itable")
    with _opened(mount_point) as fd:
        fcntl.ioctl(fd, _RESIZE_FS, struct.pack("Q", new_blocks))
    mounts.mount("", mount_point, mounts.REMOUNT, _NO_ZEROING)


def _read(path: str) -> bytes:
    with _opened(path) as fd:
        return os.read(fd, 64).strip()


@contextmanager
def _blaming(disk: str) -> Iterator[None]:
    """Whatever the kernel's reason, it is the image that is wrong. The host knows if it has failed a read itself."""
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot mount {disk} as ext4: {error.strerror or error}") from error


@contextmanager
def _opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)
