"""The plugin's entry point."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.periodic import repeat
from agentenv_host.plugin.volumes import Volumes, VolumeServices
from agentenv_plugins.volumes.content_routes import ContentRoutes
from agentenv_plugins.volumes.contents import Contents
from agentenv_plugins.volumes.disks import Disks
from agentenv_plugins.volumes.mounts import Mounts
from agentenv_plugins.volumes.release_routes import ReleaseRoutes
from agentenv_plugins.volumes.routes import VolumeRoutes
from agentenv_plugins.volumes.settings import VolumeSettings
from agentenv_plugins.volumes.store import VolumeStore
from agentenv_plugins.volumes.writers import Writers

AGENTENV_API = 2

RECONCILE_S = 30


class LayerVolumes:
    def __init__(self, host: Host, services: VolumeServices) -> None:
        store, disks = VolumeStore(services, host.timeout_scale), Disks(services.disks, host.home)
        mounts, writers = Mounts(services, store, disks), Writers(services, store, disks)
        self._store, self._mounts, self._lease = store, mounts, services.disks.guests.lease
        self.mounting, self.forking, self.unmount = mounts.mounting, mounts.forking, mounts.unmount
        self._routes = (
            VolumeRoutes(host, services, store, disks, writers),
            ReleaseRoutes(services, store, mounts),
            writers,
        )
        contents = Contents(services.disks.guests, store, disks, writers)
        self._content = ContentRoutes(store, contents, services.check_storage, host.timeout_scale)

    def operations(self) -> Sequence[Operation]:
        for each in (content := operations_of(self._content)):
            each.names_errors = True
        return [*operations_of(*self._routes), *content]

    async def inherit(self, snapshot_ids: Collection[str]) -> None:
        async with self._lease() as lease:
            await self._store.inherit(snapshot_ids, lease)

    async def run_forever(self) -> None:
        async def reconcile() -> float:
            self._mounts.has_unfinished.clear()
            await self._store.reconcile()  # first, since a release needs the record
            await self._mounts.finish()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._mounts.has_unfinished.wait(), RECONCILE_S)
            return 0

        await repeat("bring this node's volumes up to date", reconcile)


@hookimpl
def agentenv_settings() -> type[Settings]:
    return VolumeSettings


@hookimpl
def agentenv_volumes(host: Host, services: VolumeServices) -> Volumes:
    return LayerVolumes(host, services)
