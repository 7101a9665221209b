"""The filesystem provider. An untrusted tar or disk is read by a confined process of its own."""

import math
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from agentenv_host.plugin.file_tree import FileTree
from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.filesystem_reader import FilesystemReader
from agentenv_plugins.ext4 import writer
from agentenv_plugins.ext4.editing.client import Ext4Files
from agentenv_plugins.ext4.job import Job
from agentenv_plugins.ext4.reading.client import Ext4Reader
from agentenv_plugins.ext4.settings import Ext4Settings
from agentenv_plugins.ext4.unpacker_client import run_unpacker

SPARE_INODES = 32
SPARE_BLOCKS = 256  # for bitmaps, group descriptors, long directories and lost+found


class Ext4(Filesystem):
    name = "ext4"
    version = 1

    def __init__(self, settings: Ext4Settings | None = None, timeout_scale: float = 1) -> None:
        self._settings = settings or Ext4Settings()
        self._timeout_scale = timeout_scale
        self._timeout_s = self._settings.timeout_s * timeout_scale

    def make_image(self, path: Path, size_bytes: int, tar: IO[bytes] | None = None) -> None:
        writer.format_image(path, size_bytes)
        if tar:
            writer.apply_tar(path, tar)

    def make_read_only_image(self, path: Path, tar: IO[bytes]) -> None:
        with tarfile.open(fileobj=tar, mode="r:") as archive:
            members = archive.getmembers()
        inodes = len(members) + SPARE_INODES
        blocks = sum(-(-member.size // writer.BLOCK_BYTES) if member.isreg() else 1 for member in members)
        blocks += SPARE_BLOCKS + inodes * writer.INODE_BYTES // writer.BLOCK_BYTES
        writer.format_image(path, blocks * writer.BLOCK_BYTES, journal=False, inodes=inodes)
        tar.seek(0)
        writer.apply_tar(path, tar)

    async def apply_tar(
        self, disk: Path, chunks: Iterable[bytes], *, limit_bytes: int, folder: str | None, algorithm: str
    ) -> str:
        job = Job(
            disk=str(disk),
            folder=folder,
            algorithm=algorithm,
            limit_bytes=limit_bytes,
            memory_bytes=self._settings.memory_mib << 20,
            # More than its two threads can use in time. It ends an unpacker whose agent has died.
            processor_s=math.ceil(2 * self._timeout_s) + 10,
        )
        return await run_unpacker(job, chunks, self._timeout_s)

    def reader(self, scratch: Path) -> FilesystemReader:
        return Ext4Reader(self._settings, self._timeout_scale, scratch)

    def files(self, disk: Path) -> FileTree:
        return Ext4Files(self._settings, self._timeout_scale, disk)
