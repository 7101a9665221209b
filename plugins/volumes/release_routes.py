"""Takes a volume from the sandboxes that could not give it back, since they were lost with their node."""

import asyncio
from dataclasses import dataclass
from functools import partial

from agentenv_host.plugin.callers import ADMINISTRATOR, Access, acting_as
from agentenv_host.plugin.errors import ConflictError, NotFoundError
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.plugin.volumes import VolumeServices
from agentenv_plugins.volumes.mounts import Mounts
from agentenv_plugins.volumes.records import Volume
from agentenv_plugins.volumes.routes import ListedVolume
from agentenv_plugins.volumes.store import VolumeStore


@dataclass(frozen=True)
class ReleaseRoutes:
    _services: VolumeServices
    _store: VolumeStore
    _mounts: Mounts

    @operation("POST", "/volumes/{id}/release", status=200, access=Access.TEAM)
    async def release(self, call: Call) -> ListedVolume:
        """Take a volume back from a lost node and its sandboxes. The writes that only that node has are given up."""
        volume = await self._store.get_for(call.caller, call.id)
        holders = [volume.writer] if volume.writer else volume.readers
        with acting_as(ADMINISTRATOR):
            # A sandbox is unknown before it has started and after it has ended. Its node knows better, if it is up.
            starting = await self._under_way(volume.id)
            unknown = {each for each in holders if not await self._exists(each)}
            lost = unknown - starting - await self._under_way(volume.id)
        if holders and not lost:
            raise ConflictError(f"sandbox {holders[0]} has the volume {volume.name}, and is not lost", hint="kill it")
        for sandbox_id in lost:
            volume = await self._store.update(volume.id, partial(Volume.released_by, sandbox_id=sandbox_id))
        async with self._services.disks.guests.lease() as lease:
            return ListedVolume.of(await self._store.fall_back(volume, lease))

    @operation("GET", "/volumes/{id}/under-way", status=200, access=Access.ADMIN)
    async def under_way(self, call: Call) -> list[str]:
        """Between nodes: list this one's sandboxes that are taking a volume, or giving it back."""
        return await self._mounts.under_way(call.id)

    async def _under_way(self, volume_id: str) -> set[str]:
        if not self._services.nodes:
            return set(await self._mounts.under_way(volume_id))
        nodes, path = self._services.nodes(), f"/volumes/{volume_id}/under-way"
        asking = (nodes.call(each, "GET", path) for each in nodes.ids() if not nodes.is_lost(each))
        return set().union(*await asyncio.gather(*asking))

    async def _exists(self, sandbox_id: str) -> bool:
        if not (nodes := self._services.nodes):
            return bool(self._services.mounts_of(sandbox_id))
        try:
            await nodes().call(nodes().me, "GET", f"/sandboxes/{sandbox_id}")
        except NotFoundError:
            return False
        return True
