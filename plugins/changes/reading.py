"""Runs the filesystem's reader on stacks of layers.

What it derives from a disk, which is its index and the replay of its journal, is kept as a layer in the host's cache.
So that has checksums, counts against the cache's limit, and is collected like all else there.
"""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, TypeVar

from agentenv_host.plugin.disks import DiskServices
from agentenv_host.plugin.errors import ConflictError, UnreplayedError, WorkloadError, host_failure
from agentenv_host.plugin.filesystem_reader import Change, DiskPair, Entry, FilesystemReader
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import Layers

ResultT = TypeVar("ResultT")

READERS_PER_PROCESSOR = 2


class DiskReader:
    def __init__(self, services: DiskServices, scratch: Path) -> None:
        self._guests, self._storage, self._filesystem = services.guests, services.storage, services.filesystem
        self._services = services
        self._scratch = scratch
        self._turns = asyncio.Semaphore(READERS_PER_PROCESSOR * len(os.sched_getaffinity(0)))

    @cached_property
    def _reader(self) -> FilesystemReader:
        return self._filesystem.reader(self._scratch)

    async def entries(self, disk: Layers, path: bytes, lease: Lease) -> list[Entry]:
        return (await self._on(disk, lambda file: self._reader.entries(file, path), lease))[1]

    async def read(self, disk: Layers, path: bytes, offset: int, length: int, lease: Lease) -> bytes:
        return (await self._on(disk, lambda file: self._reader.read(file, path, offset, length), lease))[1]

    async def mountable(self, disk: Layers, lease: Lease) -> Layers:
        """The disk with nothing left in its journal, which a read-only mount would not see."""
        return (await self._on(disk, lambda file: self._reader.entries(file, b"/"), lease))[0]

    async def changes(
        self, old: Layers, new: Layers, root: bytes, watched: Sequence[bytes], lease: Lease
    ) -> list[Change]:
        return await self._on_pair(old, new, lambda pair: self._reader.changes(pair, root, watched), lease)

    async def write_patch(
        self, old: Layers, new: Layers, roots: Sequence[bytes], output: BinaryIO, lease: Lease
    ) -> None:
        await self._on_pair(old, new, lambda pair: self._reader.write_patch(pair, roots, output), lease)

    async def _on(
        self, disk: Layers, work: Callable[[Path], Awaitable[ResultT]], lease: Lease
    ) -> tuple[Layers, ResultT]:
        async def attempt(disk: Layers) -> tuple[Layers, ResultT]:
            async with self._attached(disk) as (file,):
                return disk, await work(file)

        return await self._replaying(disk, attempt, lease)

    async def _on_pair(
        self, old: Layers, new: Layers, work: Callable[[DiskPair], Awaitable[ResultT]], lease: Lease
    ) -> ResultT:
        async def indexed(disk: Layers) -> tuple[Layers, Layers]:
            return disk, await self._derived(f"index {self._reader.index_format}", disk, (), write_index, lease)

        async def attempt(disk: Layers) -> ResultT:
            ranges = await self._storage.differing_ranges(old, disk)
            async with self._attached(old, disk, index) as files:
                return await work(DiskPair(files[0], files[1], files[2], ranges))

        write_index = self._reader.write_index
        try:
            old, index = await self._replaying(old, indexed, lease)
        except WorkloadError as error:  # which is not this rollout's doing
            raise ConflictError(f"cannot read the disk to compare it with: {error.message}", hint=error.hint) from error
        return await self._replaying(new, attempt, lease)

    async def _replaying(self, disk: Layers, attempt: Callable[[Layers], Awaitable[ResultT]], lease: Lease) -> ResultT:
        """A journal is empty unless the guest committed between its sync and its capture, so that is tried first."""
        try:
            return await attempt(disk)
        except UnreplayedError:
            return await attempt(disk + await self._derived("replay", disk, disk, self._reader.replay_journal, lease))

    async def _derived(
        self, what: str, disk: Layers, parents: Layers, write: Callable[[Path, BinaryIO], Awaitable[None]], lease: Lease
    ) -> Layers:
        """The one layer that holds what `write` makes of the disk. It goes on top of `parents`."""

        async def make() -> Snapshot:
            with host_failure("read a disk"), tempfile.TemporaryFile(dir=self._scratch) as output:
                async with self._attached(disk) as (file,):
                    await write(file, output)
                layer = await self._storage.write_layer(await lease.new_layer_id(), output, parents)
            return await self._services.snapshot_of((layer,), (), 0, lease)

        digest = hashlib.sha256(" ".join(layer.id for layer in disk).encode()).hexdigest()
        return (await self._guests.cached(f"{what} {digest}", make, lease)).manifest.image

    @asynccontextmanager
    async def _attached(self, *disks: Layers) -> AsyncIterator[list[Path]]:
        async with self._turns, self._services.slot_to("read a disk") as slot:
            yield [await self._storage.attach_file(slot, disk) for disk in disks]
