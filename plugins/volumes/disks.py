"""Makes volumes' disks, and reads and changes their files while no guest writes to them."""

import asyncio
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from agentenv_host.plugin.disks import DiskServices
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.file_tree import Attributes, FileTree
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import Layers

ResultT = TypeVar("ResultT")

OPEN_PER_TEAM = 16
"""Each takes a slot and a process. Further requests wait."""


class Disks:
    def __init__(self, services: DiskServices, scratch: Path) -> None:
        self._guests, self._storage, self._filesystem = services.guests, services.storage, services.filesystem
        self._services = services
        self._scratch = scratch
        self._turns = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    async def empty(self, size_mib: int, lease: Lease) -> Layers:
        """Any user may write to it, and it has no lost+found."""

        async def make() -> Snapshot:
            with host_failure("make a filesystem"), tempfile.TemporaryFile(dir=self._scratch) as image:
                path = Path(f"/proc/{os.getpid()}/fd/{image.fileno()}")
                await asyncio.to_thread(self._filesystem.make_image, path, size_mib << 20)
                await (files := self._filesystem.files(path)).remove("/lost+found")
                await files.change("/", Attributes(mode=0o777))
                layer = await self._storage.write_layer(await lease.new_layer_id(), image, ())
            return await self.snapshot_of((layer,), 1, lease)

        key = f"empty volume {self._filesystem.name} {self._filesystem.version} {size_mib}"
        return (await self._guests.cached(key, make, lease)).manifest.disk

    async def snapshot_of(self, disk: Layers, image_layers: int, lease: Lease) -> Snapshot:
        disk_mib = await self._storage.disk_bytes(disk) >> 20
        return await self._services.snapshot_of(disk[:image_layers], disk[image_layers:], disk_mib, lease)

    @asynccontextmanager
    async def reading(self, team: str, snapshot: Snapshot) -> AsyncIterator[FileTree]:
        async with self._attached(team, snapshot) as (_, files):
            yield files

    async def edited(
        self, team: str, snapshot: Snapshot, edit: Callable[[FileTree], Awaitable[ResultT]], lease: Lease
    ) -> tuple[Snapshot, ResultT]:
        """A new snapshot, with one more layer and an empty journal. The collector keeps its stack short."""
        async with self._attached(team, snapshot) as (slot, files):
            result = await edit(files)
            await self._storage.switch_disk(slot, 0)
            added = await self._storage.seal_disk(slot, 0)
            # The lookup has any compaction that the snapshot has had meanwhile.
            return await lease.add(lambda lookup: _with_changes(lookup(snapshot.id), added)), result

    @asynccontextmanager
    async def _attached(self, team: str, snapshot: Snapshot) -> AsyncIterator[tuple[int, FileTree]]:
        turns = self._turns.setdefault(team, asyncio.Semaphore(OPEN_PER_TEAM))
        async with turns, self._services.slot_to("use the volume's disk") as slot:
            yield slot, self._filesystem.files(await self._storage.attach_disk(slot, 0, snapshot.manifest.disk))


def _with_changes(manifest: Manifest, added: Layers) -> Manifest:
    return manifest.changed(changes=manifest.changes + added)
