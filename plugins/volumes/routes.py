"""The routes under /volumes."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.operations import Body, Call, Name, Reply, moment, operation
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.volumes import VolumeServices
from agentenv_plugins.volumes import records
from agentenv_plugins.volumes.disks import Disks
from agentenv_plugins.volumes.records import MAX_NAME_CHARACTERS, Volume
from agentenv_plugins.volumes.settings import VolumeSettings
from agentenv_plugins.volumes.store import VolumeStore, taken
from agentenv_plugins.volumes.writers import Writers

_VolumeName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]+$", max_length=MAX_NAME_CHARACTERS)]


class NewVolume(Body):
    name: _VolumeName
    size_mb: int | None = Field(default=None, alias="sizeMB", ge=16, le=1 << 20)
    image: Name | None = None
    """Or a template, or a snapshot."""
    from_volume: _VolumeName | None = None

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if sum(map(bool, (self.size_mb, self.image, self.from_volume))) > 1:
            raise ValueError("give at most one of sizeMB, image and fromVolume")
        return self


class ListedVolume(Reply):
    volume_id: str
    name: str
    size_mb: int
    created_at: datetime
    source_volume_id: str | None
    writer: str | None
    readers: tuple[str, ...]

    @classmethod
    def of(cls, volume: Volume, **more: str) -> Self:
        return cls(
            volume_id=volume.id,
            name=volume.name,
            size_mb=volume.size_mib,
            created_at=moment(volume.created_at),
            source_volume_id=volume.source_id,
            writer=volume.writer,
            readers=volume.readers,
            **more,
        )


class VolumeAndToken(ListedVolume):
    token: str


@dataclass(frozen=True)
class VolumeRoutes:
    _host: Host
    _services: VolumeServices
    _store: VolumeStore
    _disks: Disks
    _writers: Writers

    @operation("POST", "/volumes", status=201, access=Access.TEAM, stores=True)
    async def create(self, call: Call, body: NewVolume) -> VolumeAndToken:
        """Make a volume: empty, from an image, or as a copy of another."""
        if await self._store.named(team := call.caller.team, body.name):
            raise taken(body.name)
        async with self._services.disks.guests.lease() as lease:
            volume, snapshot = await (self._copy if body.from_volume else self._new)(team, body, lease)
            await self._store.add(volume, snapshot)
        return VolumeAndToken.of(volume, token=volume.token)

    @operation("GET", "/volumes", status=200, access=Access.TEAM)
    async def search(self, call: Call) -> list[ListedVolume]:
        """List the team's volumes."""
        return [ListedVolume.of(volume) for volume in await self._store.of_team(call.caller.team)]

    @operation("GET", "/volumes/{id}", status=200, access=Access.TEAM)
    async def get(self, call: Call) -> VolumeAndToken:
        """Describe a volume, with the token for its contents."""
        return VolumeAndToken.of(volume := await self._store.get_for(call.caller, call.id), token=volume.token)

    @operation("DELETE", "/volumes/{id}", status=204, access=Access.TEAM)
    async def delete(self, call: Call) -> None:
        """Delete a volume that no sandbox has mounted."""
        await self._store.delete((await self._store.get_for(call.caller, call.id)).id, Volume.check_unmounted)

    async def _copy(self, team: str, body: NewVolume, lease: Lease) -> tuple[Volume, Snapshot]:
        if not (source := await self._store.named(team, body.from_volume or "")):
            raise NotFoundError(f"there is no volume named {body.from_volume}")
        source, snapshot = await self._store.open(
            await self._writers.checkpoint(source) if source.writer else source, lease
        )
        return source.copy_named(body.name), snapshot

    async def _new(self, team: str, body: NewVolume, lease: Lease) -> tuple[Volume, Snapshot]:
        if body.image:
            disk = (await self._services.resolver.disk_of(body.image, lease, any_name=False)).manifest.disk
        else:
            disk = await self._disks.empty(body.size_mb or self._host.settings(VolumeSettings).size_gib << 10, lease)
        snapshot = await self._disks.snapshot_of(disk, len(disk), lease)
        volume = Volume(
            id=records.new_id(team, body.name),
            team=team,
            name=body.name,
            size_mib=snapshot.manifest.disk_mib,
            image_layers=len(disk),
            version=snapshot.id,
            is_clean=not body.image,
        )
        return volume, snapshot
