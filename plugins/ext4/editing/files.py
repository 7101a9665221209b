"""The methods of `FileTree`, on a disk. The reader's code, which checks all that it reads, finds the paths."""

import errno
import os
import stat
import struct
import time
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c

from agentenv_host.plugin.errors import ConflictError, InvalidError, NotFoundError
from agentenv_plugins.ext4.editing.job import Job
from agentenv_plugins.ext4.image import ROOT, Ext4Error, Ext4Image, Node, open_image
from agentenv_plugins.ext4.reading import journal, records
from agentenv_plugins.ext4.reading.output import print_records
from agentenv_plugins.ext4.reading.tree import Place, Tree, shown
from agentenv_plugins.ext4.reading.volume import BLOCK_BYTES, Inode, Volume, corrupt, read_exactly
from agentenv_plugins.ext4.tar_stream import Metadata

CHUNK_BYTES = 1 << 20
PARENT_MODE = 0o777
_SUPERBLOCK_AT = _SUPERBLOCK_BYTES = 1024
_INCOMPATIBLE_FEATURES_AT, _NEEDS_RECOVERY = 0x60, 0x4
_CLIENTS_FAULTS = errno.ENOSPC, errno.ENAMETOOLONG, errno.EMLINK


def perform(job: Job, fd: int, source: BinaryIO, output: BinaryIO) -> None:
    _recover(fd)
    path, action = job["path"].encode(), job["action"]
    volume = Volume(fd)
    if action == "read":
        _copy_out(volume, path, output)
    elif action == "entries":
        print_records(_walk(volume, path, job["depth"]), output, job["max_records"])
    else:
        if action != "status":
            _edit(job, fd, Tree(volume), source)
            volume = Volume(fd)
        if action != "remove":
            print_records([_status(volume, path, _existing(volume, path, follow=action != "status"))], output, 1)


def _recover(fd: int) -> None:
    """Leaves the filesystem as if it had been unmounted. Its orphans stay listed, for the next mount to free."""
    if not (volume := Volume(fd)).layout.journal_inode:
        return
    if journal.needs_replay(volume):
        for number, block in journal.Journal(volume).replayed_blocks():
            _write(fd, number * BLOCK_BYTES, block)
    superblock = bytearray(read_exactly(fd, _SUPERBLOCK_AT, _SUPERBLOCK_BYTES))
    superblock[_INCOMPATIBLE_FEATURES_AT] &= ~_NEEDS_RECOVERY
    struct.pack_into("<I", superblock, _SUPERBLOCK_BYTES - 4, google_crc32c.value(bytes(superblock[:-4])) ^ 0xFFFFFFFF)
    _write(fd, _SUPERBLOCK_AT, bytes(superblock))
    os.fsync(fd)


def _write(fd: int, offset: int, data: bytes) -> None:
    if os.pwrite(fd, data, offset) < len(data):
        raise OSError(errno.EIO, os.strerror(errno.EIO))


# Reading.


def _existing(volume: Volume, path: bytes, *, follow: bool) -> Inode:
    if not (inode := Tree(volume).resolve(path, follow=follow).inode):
        raise NotFoundError(f"there is no {shown(path)}")
    return inode


def _status(volume: Volume, path: bytes, inode: Inode) -> records.Record:
    atime_ns, ctime_ns = volume.other_times_ns(inode)
    return records.entry_of(volume, path, inode) | {"atime_ns": atime_ns, "ctime_ns": ctime_ns}


def _walk(volume: Volume, path: bytes, depth: int) -> Iterator[records.Record]:
    if not (top := _existing(volume, path, follow=True)).is_directory:
        raise InvalidError(f"{shown(path)} is not a directory")
    pending = [(path.rstrip(b"/"), top, depth)]
    while pending:
        folder, directory, left = pending.pop()
        for name, number in volume.names(directory).items():
            yield _status(volume, child := folder + b"/" + name, inode := volume.inode(number))
            if inode.is_directory and left > 1:
                pending.append((child, inode, left - 1))


def _copy_out(volume: Volume, path: bytes, output: BinaryIO) -> None:
    if not stat.S_ISREG((inode := _existing(volume, path, follow=True)).mode):
        raise InvalidError(f"{shown(path)} is not a regular file")

    def write_hole(start: int, end: int) -> None:
        output.writelines(bytes(min(CHUNK_BYTES, end - at)) for at in range(start, end, CHUNK_BYTES))

    written = 0
    for offset, piece in volume.pieces(inode, 0, inode.size):
        write_hole(written, offset)
        written = offset + output.write(piece)
    write_hole(written, inode.size)


# Changing.


def _edit(job: Job, fd: int, tree: Tree, source: BinaryIO) -> None:
    path, action = job["path"].encode(), job["action"]
    place = tree.resolve(path, follow=action != "remove")
    if action in ("change", "remove"):
        _existing(tree.volume, path, follow=action == "change")
    elif place.inode and not (job["force"] and place.inode.is_directory == (action == "make_directory")):
        raise ConflictError(f"{shown(path)} exists already")
    elif place.inode and place.inode.is_directory:
        return
    try:
        with open_image(fd) as image:
            _Edit(job, image, tree.volume).apply(place, source)
    except Ext4Error as error:
        if error.code in _CLIENTS_FAULTS:
            raise InvalidError(f"cannot write {shown(path)}: {error}") from error
        if error.code == errno.EIO:
            raise OSError(errno.EIO, str(error)) from error
        raise corrupt(str(error)) from error


class _Edit:
    def __init__(self, job: Job, image: Ext4Image, before: Volume) -> None:
        self._job = job
        self._image = image
        self._before = before
        self._now_ns = time.time_ns()
        self._made: set[Node] = set()

    def apply(self, place: Place, source: BinaryIO) -> None:
        image, action = self._image, self._job["action"]
        if action == "change" and (inode := place.inode):
            image.change_metadata(Node(inode.number, stat.S_IFMT(inode.mode)), self._metadata(inode))
            return
        *parents, name = place.path.split(b"/")[1:]
        parent = ROOT
        for each in parents:
            parent = self._directory(parent, each)
        if place.inode:
            image.remove(parent, name)
        elif image.lookup(parent, name):
            raise InvalidError(f"the links in {shown(place.path)} form a loop")
        if action == "write":
            file, offset = image.new_file(parent, 0, ()), 0
            while chunk := source.read(CHUNK_BYTES):
                image.write(file, offset, chunk)
                offset += len(chunk)
            self._link(parent, name, file, self._metadata())
        elif action == "make_directory":
            self._link(parent, name, image.new_directory(parent), self._metadata())
        else:
            self._touch(parent)

    def _directory(self, parent: Node, name: bytes) -> Node:
        if node := self._image.lookup(parent, name):
            if not node.is_directory:
                raise InvalidError(f"{shown(name)} is not a directory")
            return node
        if not self._job["force"]:
            raise NotFoundError(
                f"there is no directory {shown(name)} on the way to {shown(self._job['path'].encode())}"
            )
        self._link(parent, name, node := self._image.new_directory(parent), self._metadata(mode=PARENT_MODE))
        return node

    def _link(self, parent: Node, name: bytes, node: Node, metadata: Metadata) -> None:
        self._image.link(parent, name, node)
        self._image.set_metadata(node, metadata)
        self._made.add(node)
        self._touch(parent)

    def _touch(self, directory: Node) -> None:
        if directory not in self._made:
            old = self._before.inode(directory.inode)
            same = Metadata(permissions=old.mode, uid=old.uid, gid=old.gid, mtime_ns=self._now_ns)
            self._image.set_metadata(directory, same)

    def _metadata(self, old: Inode | None = None, mode: int | None = None) -> Metadata:
        wanted = self._job["mode"] if mode is None else mode, self._job["uid"], self._job["gid"]
        present = (old.mode, old.uid, old.gid) if old else (0, 0, 0)
        mode, uid, gid = (kept if new is None else new for new, kept in zip(wanted, present, strict=True))
        return Metadata(permissions=mode, uid=uid, gid=gid, mtime_ns=self._now_ns)
