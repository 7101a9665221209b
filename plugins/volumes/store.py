"""Volumes' records, and the snapshots that hold their disks.

A record changes only by compare-and-swap, which is what keeps a volume to one writer. It names a snapshot, which is
kept before the swap and let go of after the next. In a cluster the records are shared, and each node has a copy of
those whose snapshots it keeps. It puts those back if the cluster has lost them, or has never had them.
"""

import asyncio
import logging
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from agentenv_host.plugin.callers import Caller
from agentenv_host.plugin.errors import DamagedError, InvalidError, NotFoundError, UnavailableError
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.volumes import VolumeServices
from agentenv_plugins.volumes import records
from agentenv_plugins.volumes.records import Fallback, Volume
from agentenv_plugins.volumes.tables import LocalTable, SharedTable, Table

log = logging.getLogger(__name__)

STORED_WITHIN_S = 45
"""Short of the SDKs' own timeout, so that they get our reason."""
POLL_S = 0.1
DELETION_KEPT_S = 90 * 86400
"""A node that has been away for longer brings a deleted volume back."""


class VolumeStore:
    def __init__(self, services: VolumeServices, timeout_scale: float) -> None:
        self._kept = services.kept
        self._nodes = services.nodes
        self._scale = timeout_scale
        self._local = LocalTable(services.database, "volumes")
        self._table: Table = SharedTable(services.nodes, "records") if services.nodes else self._local
        self._deleted = SharedTable(services.nodes, "deleted", DELETION_KEPT_S) if services.nodes else None
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    # Reading.

    async def get(self, volume_id: str) -> Volume:
        return (await self._read(volume_id))[0]

    async def get_for(self, caller: Caller, volume_id: str) -> Volume:
        if not caller.may_reach((volume := await self.get(volume_id)).team):
            raise records.not_found(volume_id)
        return volume

    async def named(self, team: str, name: str) -> Volume | None:
        return _parsed(await self._table.read(records.key_of_name(team, name)))

    async def of_team(self, team: str) -> list[Volume]:
        found = map(Volume.model_validate_json, (await self._table.read_all(f"{records.folder_of(team)}/")).values())
        return sorted((volume for volume in found if volume.team == team), key=lambda volume: volume.name)

    async def open(self, volume: Volume, lease: Lease) -> tuple[Volume, Snapshot]:
        """Its disk, with the record that names that, which may be newer. Another node's is waited for."""
        deadline = time.monotonic() + STORED_WITHIN_S * self._scale
        while not (snapshot := await self._kept.get(_version_key(volume), lease) or await self._fetch(volume, lease)):
            before, volume = volume, await self.get(volume.id)
            if before.version == volume.version:
                if self._table is self._local:
                    raise DamagedError(f"the disk of the volume {volume.name} is missing from the database")
                if time.monotonic() > deadline:
                    message = f"the last change to the volume {volume.name} is not in the snapshot store yet"
                    raise UnavailableError(message, hint="try again; if its node is gone for good, release the volume")
                await asyncio.sleep(POLL_S)
        return volume, snapshot

    async def inherit(self, versions: Collection[str], lease: Lease) -> None:
        for volume in map(Volume.model_validate_json, (await self._table.read_all()).values()):
            for version in (volume.version, *([volume.fallback.version] if volume.fallback else [])):
                if version in versions:
                    await self._fetch(volume, lease, version)

    async def _fetch(self, volume: Volume, lease: Lease, version: str | None = None) -> Snapshot | None:
        key = _version_key(wanted := volume.changed(version=version or volume.version))
        async with self._lock(volume.id):
            if not (snapshot := await self._kept.get(key, lease)) and (
                snapshot := await self._kept.fetch(wanted.version, lease)
            ):
                await self._kept.put(key, snapshot, volume.team)
                await self._remember(volume)
            return snapshot

    async def _read(self, volume_id: str) -> tuple[Volume, str]:
        copy = None if self._table is self._local else await self._copy_of(volume_id)
        text = await self._table.read(records.key_of_id(volume_id)) or ""
        volume = found if (found := _parsed(text)) and found.id == volume_id else None
        if copy and (volume.generation < copy.generation if volume else not await self._is_deleted(volume_id)):
            raise UnavailableError(
                f"the cluster has yet to get the volume {copy.name} from this node", hint="try again"
            )
        if not volume:
            raise records.not_found(volume_id)
        return volume, text

    async def _copy_of(self, volume_id: str) -> Volume | None:
        copy = _parsed(await self._local.read(records.key_of_id(volume_id)))
        return copy if copy and copy.id == volume_id else None

    async def _is_deleted(self, volume_id: str) -> bool:
        return bool(self._deleted and await self._deleted.read(volume_id))

    # Changing.

    async def add(self, volume: Volume, snapshot: Snapshot) -> None:
        async with self._lock(volume.id):
            await self._kept.put(_version_key(volume), snapshot, volume.team)
            if not await self._table.swap(records.key_of_id(volume.id), None, volume.model_dump_json()):
                await self._let_go(volume.id)
                raise taken(volume.name)
            await self._remember(volume)

    async def update(
        self, volume_id: str, change: Callable[[Volume], Volume], snapshot: Snapshot | None = None
    ) -> Volume:
        """`change` may refuse by raising, and may be called again. It may make `snapshot` the version."""
        async with self._lock(volume_id):
            while True:
                old, text = await self._read(volume_id)
                if (new := change(old)) == old:
                    return old
                new = new.changed(generation=old.generation + 1)
                if snapshot and new.version == snapshot.id:
                    new = new.changed(fallback=await self._fallback_after(old))
                    await self._kept.put(_version_key(new), snapshot, new.team)
                if await self._table.swap(records.key_of_id(volume_id), text, new.model_dump_json()):
                    break
            await self._remember(new)
            await self._let_go(volume_id, but=new)
            return new

    async def _fallback_after(self, old: Volume) -> Fallback | None:
        if not self._nodes:
            return None
        is_unsent = await self._kept.is_unsent(_version_key(old))
        stored = (old.fallback and old.fallback.version) if is_unsent else old.version
        return Fallback(node=self._nodes().me, version=stored) if stored else None

    async def fall_back(self, volume: Volume, lease: Lease) -> Volume:
        """To the last version that was stored, if a lost node alone has the present one."""
        if not ((fallback := volume.fallback) and self._nodes and self._nodes().is_lost(fallback.node)):
            return volume
        if await self._fetch(volume, lease):
            return volume
        earlier = {"version": fallback.version, "fallback": None, "is_clean": False}
        return await self.update(
            volume.id, lambda old: old.changed(**earlier) if old.version == volume.version else old
        )

    async def delete(self, volume_id: str, check: Callable[[Volume], None]) -> None:
        async with self._lock(volume_id):
            while True:
                volume, text = await self._read(volume_id)
                check(volume)
                if self._deleted:  # first, or a node that saw neither this nor the record would put the record back
                    await self._deleted.swap(volume_id, None, '{"format": 1}')
                if await self._table.swap(records.key_of_id(volume_id), text, None):
                    break
            await self._forget(volume_id)

    # Bringing this node into line with the records.

    async def reconcile(self) -> None:
        """After a crash, a cancelled change, another node's change, or the loss of the cluster's records."""
        versions = defaultdict[str, list[str]](list)
        for key in await self._kept.keys("volume "):
            versions[key.split()[1]].append(key)
        copies = map(Volume.model_validate_json, (await self._local.read_all()).values())
        if not (generations := dict.fromkeys(versions, math.inf) | {copy.id: copy.generation for copy in copies}):
            return
        texts = await self._table.read_all()
        for volume_id, generation in generations.items():
            seen = _parsed(texts.get(records.key_of_id(volume_id)))
            if not (seen and seen.generation >= generation and versions[volume_id] == [_version_key(seen)]):
                async with self._lock(volume_id):
                    await self._reconcile(volume_id)
            if seen and seen.fallback and _version_key(seen) in versions[volume_id]:
                await self._note_if_stored(seen)

    async def _note_if_stored(self, volume: Volume) -> None:
        if await self._kept.keys(key := _version_key(volume)) and not await self._kept.is_unsent(key):
            with suppress(NotFoundError):
                await self.update(
                    volume.id, lambda old: old.changed(fallback=None) if _version_key(old) == key else old
                )

    async def _reconcile(self, volume_id: str) -> None:
        key = records.key_of_id(volume_id)
        copy, text = await self._copy_of(volume_id), await self._table.read(key)
        if (shared := _parsed(text)) and shared.id == volume_id:
            if copy and copy.generation > shared.generation:
                await self._table.swap(key, text, copy.model_dump_json())
            elif _needed_keys(shared).intersection(await self._kept.keys(f"volume {volume_id} ")):
                await self._remember(shared)
                await self._let_go(volume_id, but=shared)
            elif copy and copy.generation == shared.generation:  # no other node may have a copy as new
                await self._let_go(volume_id)
            else:
                await self._forget(volume_id)
        elif not copy or await self._is_deleted(volume_id):
            await self._forget(volume_id)
        elif shared:
            log.error("this node keeps its volume %s hidden, since the cluster has another of that name", copy.name)
        elif await self._table.swap(key, None, copy.model_dump_json()):
            log.info("the cluster now has this node's volume %s", copy.name)

    async def _remember(self, volume: Volume) -> None:
        if self._table is self._local:
            return
        key = records.key_of_id(volume.id)
        copy = _parsed(await self._local.read(key))
        if copy and copy.id != volume.id:
            if not await self._is_deleted(copy.id):
                return  # a hidden volume has no other record
        elif copy and copy.generation >= volume.generation:
            return
        await self._local.write(key, volume.model_dump_json())

    async def _forget(self, volume_id: str) -> None:
        await self._let_go(volume_id)
        text = await self._local.read(key := records.key_of_id(volume_id))
        if (copy := _parsed(text)) and copy.id == volume_id:
            await self._local.swap(key, text, None)

    async def _let_go(self, volume_id: str, *, but: Volume | None = None) -> None:
        for key in await self._kept.keys(f"volume {volume_id} "):
            if not but or key not in _needed_keys(but):
                await self._kept.delete(key)

    def _lock(self, volume_id: str) -> asyncio.Lock:
        return self._locks.setdefault(volume_id, asyncio.Lock())


def taken(name: str) -> InvalidError:
    return InvalidError(f"there is already a volume named {name}")


def _version_key(volume: Volume) -> str:
    return f"volume {volume.id} {volume.version}"


def _needed_keys(volume: Volume) -> set[str]:
    earlier = [volume.changed(version=volume.fallback.version)] if volume.fallback else []
    return set(map(_version_key, [volume, *earlier]))


def _parsed(text: str | None) -> Volume | None:
    return Volume.model_validate_json(text) if text else None
