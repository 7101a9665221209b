"""Picks the way to a volume's files: through the guest that is writing to it, or else through its disk."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from agentenv_host.plugin.disks import GuestDisks
from agentenv_host.plugin.errors import ConflictError, UnavailableError
from agentenv_host.plugin.file_tree import FileTree
from agentenv_plugins.volumes.disks import Disks
from agentenv_plugins.volumes.guest_files import GuestFiles
from agentenv_plugins.volumes.records import Volume
from agentenv_plugins.volumes.store import VolumeStore
from agentenv_plugins.volumes.writers import Writers

ResultT = TypeVar("ResultT")


class Contents:
    def __init__(self, guests: GuestDisks, store: VolumeStore, disks: Disks, writers: Writers) -> None:
        self._lease = guests.lease
        self._store = store
        self._disks = disks
        self._writers = writers
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    @asynccontextmanager
    async def reading(self, volume: Volume) -> AsyncIterator[FileTree]:
        if volume.writer:
            try:
                await (files := self._through_writer(volume)).status("/")
            except ConflictError:  # it is paused, or has unmounted the volume
                volume = await self._writers.checkpoint(volume)
            else:
                yield files
                return
        async with self._lease() as lease:
            _, snapshot = await self._store.open(volume, lease)
            async with self._disks.reading(volume.team, snapshot) as on_disk:
                yield on_disk

    async def edit(self, volume: Volume, edit: Callable[[FileTree], Awaitable[ResultT]]) -> ResultT:
        """It is durable on return. On a disk it happens whole or not at all."""
        if not volume.writer:
            async with self._locks.setdefault(volume.id, asyncio.Lock()):
                if not (volume := await self._store.get(volume.id)).writer:
                    return await self._edit_disk(volume, edit)
        return await edit(self._through_writer(volume))

    async def _edit_disk(self, volume: Volume, edit: Callable[[FileTree], Awaitable[ResultT]]) -> ResultT:
        def with_edit(old: Volume) -> Volume:
            old.check_unmounted()
            if old.version != volume.version:
                raise UnavailableError(f"the volume {old.name} was changed meanwhile", hint="send the request again")
            return old.changed(version=snapshot.id, is_clean=True)

        volume.check_unmounted()
        async with self._lease() as lease:
            volume, snapshot = await self._store.open(volume, lease)
            snapshot, result = await self._disks.edited(volume.team, snapshot, edit, lease)
            await self._store.update(volume.id, with_edit, snapshot)
            return result

    def _through_writer(self, volume: Volume) -> FileTree:
        return GuestFiles(partial(self._writers.call, volume))
