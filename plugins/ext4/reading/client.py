"""The agent's side of the reader. A filesystem may have taken that over, so all that it says is bounded and checked."""

import asyncio
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.filesystem_reader import Change, DiskPair, DiskRecord, Entry, FilesystemReader
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.ext4.processes import MAX_LIST_BYTES, Processes
from agentenv_plugins.ext4.reading.job import Job, Task
from agentenv_plugins.ext4.settings import Ext4Settings

RecordT = TypeVar("RecordT", bound=DiskRecord)


class Ext4Reader(FilesystemReader):
    index_format = "ext4 1"

    def __init__(self, settings: Ext4Settings, timeout_scale: float, scratch: Path) -> None:
        self._settings = settings
        self._processes = Processes(settings, timeout_scale)
        self._scratch = scratch

    async def replay_journal(self, disk: Path, output: BinaryIO) -> None:
        with host_failure("open a disk"):
            size_bytes = await asyncio.to_thread(_size_of, disk)
        await self._run("replay", [disk], output, size_bytes)

    async def write_index(self, disk: Path, output: BinaryIO) -> None:
        await self._run("index", [disk], output, self._settings.memory_mib << 20)

    async def entries(self, disk: Path, path: bytes) -> list[Entry]:
        return await self._list(Entry, "entries", [disk], [path])

    async def read(self, disk: Path, path: bytes, offset: int, length: int) -> bytes:
        with host_failure("read a file"), tempfile.TemporaryFile(dir=self._scratch) as output:
            await self._run("read", [disk], output, length, [path], [range(offset, offset + length)])
            return await in_own_thread(output.read)

    async def changes(self, pair: DiskPair, root: bytes, watched: Sequence[bytes]) -> list[Change]:
        return await self._list(Change, "changes", [pair.old, pair.new, pair.index], [root, *watched], pair.ranges)

    async def write_patch(self, pair: DiskPair, roots: Sequence[bytes], output: BinaryIO) -> None:
        disks = [pair.old, pair.new, pair.index]
        await self._run("patch", disks, output, self._settings.max_answer_mib << 20, roots, pair.ranges)

    async def _list(
        self, model: type[RecordT], task: Task, disks: list[Path], paths: list[bytes], ranges: Sequence[range] = ()
    ) -> list[RecordT]:
        with host_failure("read a disk"), tempfile.TemporaryFile(dir=self._scratch) as output:
            await self._run(
                task, disks, output, min(MAX_LIST_BYTES, self._settings.max_answer_mib << 20), paths, ranges
            )
            return await in_own_thread(lambda: list(model.read_lines(output)))

    async def _run(
        self,
        task: Task,
        disks: list[Path],
        output: BinaryIO,
        output_bytes: int,
        paths: Sequence[bytes] = (),
        ranges: Sequence[range] = (),
    ) -> None:
        """Whatever happens, the process has gone by the end."""
        job = Job(
            task=task,
            disks=list(map(str, disks)),
            paths=[path.hex() for path in paths],
            ranges=[(each.start, each.stop) for each in ranges],
            max_records=self._settings.max_paths,
            output_bytes=output_bytes,
            memory_bytes=self._settings.memory_mib << 20,
            processor_s=self._processes.processor_s + 1,
        )
        with host_failure("read a disk"):
            async with self._processes.running(__package__, stdout=output) as process:
                await asyncio.wait_for(process.communicate(json.dumps(job).encode()), self._processes.patience_s)
        output.seek(0)


def _size_of(disk: Path) -> int:
    with disk.open("rb") as file:
        return file.seek(0, os.SEEK_END)
