"""A filesystem that a guest wrote, as inodes and blocks: typed bindings of native/ext4_reader.h.

Whatever is wrong with the filesystem raises WorkloadError, and a failure of the disk itself OSError.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from agentenv_host.plugin.errors import WorkloadError
from agentenv_plugins.ext4._ext4 import ffi, lib

BLOCK_BYTES = 4096
ROOT = 2
MAX_PATH_BYTES = 4095
MAX_RUNS = 1 << 20
MAX_FILE_BYTES = (BLOCK_BYTES << 32) - 1
PIECE_BLOCKS = 256
_DISK_FAILURES = errno.EIO, errno.ENOTCONN, errno.ECONNABORTED, errno.ESTALE, errno.ENOENT, errno.ENODEV
_TYPES = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK
_RECORD = struct.Struct("<IHBx")


def corrupt(how: str) -> WorkloadError:
    return WorkloadError(f"its filesystem is corrupt: {how}")


class Run(NamedTuple):
    logical: int
    physical: int
    length: int
    """All three count blocks."""

    @property
    def end(self) -> int:
        return self.logical + self.length


class Inode(NamedTuple):
    number: int
    mode: int
    uid: int
    gid: int
    links: int
    size: int
    mtime_ns: int
    device: int
    short_target: bytes
    runs: list[Run]
    """In order, and within its size."""
    other_blocks: list[int]
    """Those that hold its runs and its extended attributes."""

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def blocks(self) -> Iterator[int]:
        return (block for run in self.runs for block in range(run.physical, run.physical + run.length))


class Volume:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.disk_bytes = os.lseek(fd, 0, os.SEEK_END)
        self.layout: Any = ffi.new("struct ext4_layout *")
        handle = ffi.new("struct ext4_reader **")
        _check(lib.ext4_reader_open(fd, self.disk_bytes, handle, self.layout), "its superblock")
        self._handle = ffi.gc(handle[0], lib.ext4_reader_close)
        self._inode: Any = ffi.new("struct ext4_inode *")
        self._length = ffi.new("size_t *")
        self._runs, self._buffer = ffi.new("struct ext4_run[]", MAX_RUNS >> 14), ffi.new("char[]", 16 * BLOCK_BYTES)

    def inode_tables(self) -> list[int]:
        """The first block of each group's."""
        return [lib.ext4_inode_table(self._handle, group) for group in range(self.layout.group_count)]

    def inode(self, number: int) -> Inode:
        _check(lib.ext4_read_inode(self._handle, number, found := self._inode), f"inode {number}")
        mode, size, is_link = found.mode, found.size, stat.S_ISLNK(found.mode)
        if not found.links or stat.S_IFMT(mode) not in _TYPES or (number == ROOT and not stat.S_ISDIR(mode)):
            raise corrupt(f"inode {number} has a name, but is free or of the wrong type")
        if size > MAX_FILE_BYTES or (is_link and not 0 < size <= MAX_PATH_BYTES) or found.mtime_ns >= 10**9:
            raise corrupt(f"inode {number} has an impossible size or time")
        runs, other_blocks = self._blocks_of(number, size) if found.has_blocks else ([], [])
        if found.xattr_block:
            other_blocks.append(found.xattr_block)
        target = ffi.buffer(found.short_target, size)[:] if is_link and not found.has_blocks else b""
        mtime_ns, device = found.mtime_s * 10**9 + found.mtime_ns, os.makedev(found.major, found.minor)
        return Inode(
            number, mode, found.uid, found.gid, found.links, size, mtime_ns, device, target, runs, other_blocks
        )

    def other_times_ns(self, inode: Inode) -> tuple[int, int]:
        """Of its last access and its last change of status, to the second."""
        _check(lib.ext4_read_inode(self._handle, inode.number, self._inode), f"inode {inode.number}")
        return self._inode.atime_s * 10**9, self._inode.ctime_s * 10**9

    def _blocks_of(self, number: int, size: int) -> tuple[list[Run], list[int]]:
        while True:
            self._length[0] = len(self._runs)
            if (code := lib.ext4_read_runs(self._handle, number, self._runs, self._length)) != errno.E2BIG:
                break
            if len(self._runs) >= MAX_RUNS:
                raise WorkloadError(f"a file is in more than {MAX_RUNS} pieces")
            self._runs = ffi.new("struct ext4_run[]", 128 * len(self._runs))
        _check(code, f"the extents of inode {number}")
        runs, maps, end, size_blocks = list[Run](), [], 0, -(-size // BLOCK_BYTES)
        for each in self._runs[0 : self._length[0]]:
            run = Run(each.logical, each.physical, each.count)
            if not 0 < run.physical < run.physical + run.length <= self.layout.block_count:
                raise corrupt(f"inode {number} has blocks outside the filesystem")
            if each.is_map:
                maps.append(run.physical)
                continue
            if run.logical < end:
                raise corrupt(f"the extents of inode {number} are out of order")
            if (end := run.end) <= size_blocks:
                runs.append(run)
            elif run.logical < size_blocks:
                runs.append(run._replace(length=size_blocks - run.logical))
        if sum(run.length for run in runs) > self.layout.block_count:
            raise corrupt(f"inode {number} has more blocks than the filesystem")
        return runs, maps

    def names(self, directory: Inode, blocks: Iterable[int] | None = None) -> dict[bytes, int]:
        """The inode of each name in those of its blocks, or in all."""
        names, what = dict[bytes, int](), f"the directory at inode {directory.number}"
        for block in directory.blocks() if blocks is None else blocks:
            _check(lib.ext4_read_directory_block(self._handle, directory.number, block, self._buffer), what)
            for name, number in _records(ffi.buffer(self._buffer, BLOCK_BYTES)[:], what):
                if not name or b"/" in name or b"\0" in name or name in names or number < self.layout.first_inode:
                    raise corrupt(f"{what} has an impossible entry, or has one twice")
                names[name] = number
        return names

    def xattrs(self, inode: Inode) -> list[tuple[bytes, bytes]]:
        self._length[0] = len(self._buffer)
        code = lib.ext4_read_xattrs(self._handle, inode.number, self._buffer, self._length)
        _check(code, f"the extended attributes of inode {inode.number}")
        rest, found = ffi.buffer(self._buffer, self._length[0])[:], []
        while rest:
            name, _, rest = rest.partition(b"\0")
            (length,) = struct.unpack_from("I", rest)
            found.append((name, rest[4 : 4 + length]))
            rest = rest[4 + length :]
        return sorted(found)

    def target(self, symlink: Inode) -> bytes:
        if b"\0" in (target := symlink.short_target or self.read(symlink, 0, symlink.size)):
            raise corrupt(f"the symlink at inode {symlink.number} has a NUL")
        return target

    def read(self, inode: Inode, offset: int, length: int) -> bytes:
        data = bytearray(max(0, min(length, inode.size - offset)))
        for at, piece in self.pieces(inode, offset, offset + length):
            data[at - offset : at - offset + len(piece)] = piece
        return bytes(data)

    def pieces(self, inode: Inode, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """Its data between those offsets, each piece with its own. Holes are left out."""
        for run in inode.runs:
            stop, shift = min(end, inode.size, run.end * BLOCK_BYTES), (run.physical - run.logical) * BLOCK_BYTES
            for at in range(max(start, run.logical * BLOCK_BYTES), stop, PIECE_BLOCKS * BLOCK_BYTES):
                yield at, read_exactly(self._fd, at + shift, min(stop - at, PIECE_BLOCKS * BLOCK_BYTES))

    def read_blocks(self, first: int, count: int = 1) -> bytes:
        if first + count > self.layout.block_count:
            raise corrupt(f"block {first + count - 1} is outside the filesystem")
        return read_exactly(self._fd, first * BLOCK_BYTES, count * BLOCK_BYTES)


def read_exactly(fd: int, offset: int, length: int) -> bytes:
    if len(data := os.pread(fd, length, offset)) < length:  # FUSE gives what it had before a failure
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    return data


def _records(block: bytes, what: str) -> Iterator[tuple[bytes, int]]:
    """The nodes of a hash tree, and a block's checksum, are made to look like unused records."""
    at = 0
    while at < BLOCK_BYTES:
        number, length, name_bytes = _RECORD.unpack(block[at : at + _RECORD.size].ljust(_RECORD.size, b"\0"))
        if length % 4 or not _RECORD.size + name_bytes <= length <= BLOCK_BYTES - at:
            raise corrupt(f"{what} has a record of an impossible length")
        if number and (name := block[at + _RECORD.size : at + _RECORD.size + name_bytes]) not in (b".", b".."):
            yield name, number
        at += length


def _check(code: int, what: str) -> None:
    if code in _DISK_FAILURES:
        raise OSError(code, os.strerror(code))
    if code:
        raise corrupt(f"{what}: {os.fsdecode(ffi.string(lib.ext4_strerror(code)))}")
