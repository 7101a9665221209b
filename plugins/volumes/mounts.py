"""Lends volumes to sandboxes, and takes them back.

A note on this node's disk comes before each mount and each release. So one that a crash or the cluster's absence has
interrupted is finished later, and until then the volume stays taken.
"""

import asyncio
import logging
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Literal

from agentenv_host.plugin.errors import AgentenvError, InvalidError, NotFoundError
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.stored import Stored
from agentenv_host.plugin.volumes import Mount, Mounter, VolumeServices
from agentenv_plugins.volumes.disks import Disks
from agentenv_plugins.volumes.records import MAX_NAME_CHARACTERS, Volume
from agentenv_plugins.volumes.store import VolumeStore
from agentenv_plugins.volumes.tables import LocalTable

log = logging.getLogger(__name__)

READ_ONLY_KEY = "agentenv.readOnlyVolumes"
"""In the metadata, for the SDKs, which cannot send a field of ours: names, with commas between."""


class _Note(Stored):
    """This is a stored format."""

    format: Literal[1] = 1
    action: Literal["mount", "copy", "release"]
    """A mount is undone, and a fork's copy deleted, unless the sandbox has started."""


class Mounts:
    def __init__(self, services: VolumeServices, store: VolumeStore, disks: Disks) -> None:
        self._services = services
        self._store = store
        self._disks = disks
        self._notes = LocalTable(services.database, "volume_notes")
        self._starting: set[str] = set()
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.has_unfinished = asyncio.Event()

    @asynccontextmanager
    async def mounting(
        self, mounter: Mounter, wanted: Sequence[Mount], lease: Lease
    ) -> AsyncIterator[Mapping[Mount, Layers]]:
        mounts = [await self._found(mounter.team, each) for each in _with_modes(wanted, mounter.metadata)]
        async with self._starting_of(mounter.sandbox_id):
            # In one order, so that of two creates that want the same volumes, one gets them all.
            ordered = sorted(mounts, key=lambda mount: mount.volume_id)
            volumes = {mount: await self._take(mounter.sandbox_id, mount) for mount in ordered}
            yield {mount: await self._disk_for(mount, volumes[mount], lease) for mount in mounts}

    @asynccontextmanager
    async def forking(
        self, mounter: Mounter, parents: Mapping[Mount, Layers], lease: Lease
    ) -> AsyncIterator[Sequence[Mount]]:
        async def inherited(mount: Mount, disk: Layers) -> Mount:
            if mount.read_only:
                await self._take(mounter.sandbox_id, mount)
                return mount
            parent, suffix = await self._store.get(mount.volume_id), f"-{mounter.sandbox_id}"
            snapshot = await self._disks.snapshot_of(disk, parent.image_layers, lease)
            copy = parent.copy_named(parent.name[: MAX_NAME_CHARACTERS - len(suffix)] + suffix)
            await self._note(mounter.sandbox_id, copy.id, "copy")
            await self._store.add(
                copy.changed(version=snapshot.id, is_clean=False, writer=mounter.sandbox_id), snapshot
            )
            return Mount(name=copy.name, path=mount.path, volume_id=copy.id)

        async with self._starting_of(mounter.sandbox_id):
            yield [await inherited(mount, disk) for mount, disk in parents.items()]

    async def unmount(self, mounter: Mounter, mount: Mount, disk: Layers | None, lease: Lease) -> None:
        key = f"{(sandbox_id := mounter.sandbox_id)}/{mount.volume_id}"
        async with self._lock(key):
            if disk:
                snapshot = await self._disks.snapshot_of(disk, len(disk), lease)
                await self._services.kept.put(_left_key(sandbox_id, mount.volume_id), snapshot, mounter.team)
            await self._note(sandbox_id, mount.volume_id, "release")
        await self._try_to_finish(sandbox_id)

    async def finish(self, prefix: str = "") -> None:
        """What the notes say, of every sandbox or of one."""
        failure = None
        for key in await self._notes.read_all(prefix):
            try:
                async with self._lock(key):
                    await self._finish(key)
            except AgentenvError as error:
                failure = error
        if failure:
            raise failure

    async def under_way(self, volume_id: str) -> list[str]:
        """The sandboxes that are taking the volume, or giving it back."""
        return [key.partition("/")[0] for key in await self._notes.read_all() if key.endswith(f"/{volume_id}")]

    # Taking.

    async def _found(self, team: str, wanted: Mount) -> Mount:
        if not (volume := await self._store.named(team, wanted.name)):
            raise InvalidError(f"there is no volume named {wanted.name[:MAX_NAME_CHARACTERS]!r}")
        return wanted.model_copy(update={"volume_id": volume.id})

    async def _take(self, sandbox_id: str, mount: Mount) -> Volume:
        await self._note(sandbox_id, mount.volume_id, "mount")
        return await self._store.update(
            mount.volume_id, lambda old: old.mounted_by(sandbox_id, read_only=mount.read_only)
        )

    async def _disk_for(self, mount: Mount, volume: Volume, lease: Lease) -> Layers:
        if not mount.read_only or volume.is_clean:
            return (await self._store.open(volume, lease))[1].manifest.disk
        async with self._lock(volume.id):  # so that a burst of readers replays the journal once
            volume, snapshot = await self._store.open(await self._store.get(volume.id), lease)
            if not volume.is_clean:
                snapshot, _ = await self._disks.edited(volume.team, snapshot, lambda files: files.status("/"), lease)
                clean = {"version": snapshot.id, "is_clean": True}
                await self._store.update(
                    volume.id, lambda old: old.changed(**clean) if old.version == volume.version else old, snapshot
                )
            return snapshot.manifest.disk

    @asynccontextmanager
    async def _starting_of(self, sandbox_id: str) -> AsyncIterator[None]:
        self._starting.add(sandbox_id)
        try:
            yield
        finally:
            self._starting.remove(sandbox_id)
            await self._try_to_finish(sandbox_id)

    async def _note(self, sandbox_id: str, volume_id: str, action: Literal["mount", "copy", "release"]) -> None:
        await self._notes.write(f"{sandbox_id}/{volume_id}", _Note(action=action).model_dump_json())

    # Giving back.

    async def _try_to_finish(self, sandbox_id: str) -> None:
        if (nodes := self._services.nodes) and not nodes().me:  # the agent is recovering, and has yet to join
            return
        try:
            await self.finish(f"{sandbox_id}/")
        except AgentenvError as error:
            log.warning("the volumes of sandbox %s stay as they are for now: %s", sandbox_id, error)
            self.has_unfinished.set()

    async def _finish(self, key: str) -> None:
        sandbox_id, volume_id = key.split("/")
        if sandbox_id in self._starting:
            return
        has_started = bool(self._services.mounts_of(sandbox_id))  # first, since one that ends rewrites its note
        if not (text := await self._notes.read(key)):
            return
        action = _Note.model_validate_json(text).action
        with suppress(NotFoundError):
            if action == "copy" and not has_started:
                await self._store.delete(volume_id, lambda _: None)
            elif action == "release" or not has_started:
                await self._release(sandbox_id, volume_id)
        if action == "release":
            await self._services.kept.delete(_left_key(sandbox_id, volume_id))
        await self._notes.write(key, None)

    async def _release(self, sandbox_id: str, volume_id: str) -> None:
        def released(old: Volume) -> Volume:
            if snapshot and old.writer == sandbox_id:
                old = old.changed(version=snapshot.id, is_clean=False)
            return old.released_by(sandbox_id)

        async with self._services.disks.guests.lease() as lease:
            if snapshot := await self._services.kept.get(_left_key(sandbox_id, volume_id), lease):
                image_layers = (await self._store.get(volume_id)).image_layers
                snapshot = await self._disks.snapshot_of(snapshot.manifest.disk, image_layers, lease)
            await self._store.update(volume_id, released, snapshot)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())


def _left_key(sandbox_id: str, volume_id: str) -> str:
    """Of the disk that a writer has left, until the volume's record names it."""
    return f"unreleased-volume {volume_id} {sandbox_id}"


def _with_modes(wanted: Sequence[Mount], metadata: Mapping[str, str]) -> list[Mount]:
    read_only = {name.strip() for name in metadata.get(READ_ONLY_KEY, "").split(",")} - {""}
    if unknown := read_only - set(names := [mount.name for mount in wanted]):
        raise InvalidError(f"the metadata's {READ_ONLY_KEY} names {min(unknown)[:64]!r}, which is not being mounted")
    if len(set(names)) < len(names):
        raise InvalidError("a sandbox can mount a volume only once")
    return [mount.model_copy(update={"read_only": mount.read_only or mount.name in read_only}) for mount in wanted]
