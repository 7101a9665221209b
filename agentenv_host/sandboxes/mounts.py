"""The volumes of sandboxes. A plugin says who may mount which, and gets each disk back when its sandbox ends.

While a sandbox lives, a volume is one of its drives, and is captured like any other.
"""

import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from agentenv_host.plugin.errors import (
    AgentenvError,
    ConflictError,
    DamagedError,
    GuestError,
    InvalidError,
    NotFoundError,
    UnavailableError,
)
from agentenv_host.plugin.manifest import Drive, Manifest
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.plugin.storage import BlockStorage, Layers
from agentenv_host.plugin.volumes import Mount, Mounter, Volumes
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.requests import CreateRequest
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.vm.launcher import Launcher
from agentenv_host.vm.running import RunningVm

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mounts:
    _plugin: Volumes | None
    _catalog: Catalog
    _storage: BlockStorage
    _launcher: Launcher
    _failures: dict[str, tuple[Record, AgentenvError]] = field(default_factory=dict)
    """By id, the writers whose volumes could not be given back."""

    @asynccontextmanager
    async def for_create(self, sandbox_id: str, request: CreateRequest, lease: Lease) -> AsyncIterator[CreateRequest]:
        if not request.volumes:
            yield request
            return
        self._check_saved(request.team, {mount.name for mount in request.volumes})
        mounter = Mounter(sandbox_id, request.team, request.metadata)
        async with self._volumes(InvalidError).mounting(mounter, request.volumes, lease) as disks:
            yield request.with_volumes(disks)

    @asynccontextmanager
    async def for_fork(self, child: Record, captured: Manifest, lease: Lease) -> AsyncIterator[Record]:
        if not child.volumes:
            yield child
            return
        disks = {mount: _by_path(captured)[mount.path].disk for mount in child.volumes}
        async with self._volumes().forking(_mounter(child), disks, lease) as mounts:
            yield child.changed(volumes=tuple(mounts))

    async def check_rollback(self, record: Record, target: Manifest, lease: Lease) -> None:
        """The target's guest has cached the filesystems that it had, so it cannot be given others."""
        if record.written_paths:
            hint = "it would undo writes to the volume; create a sandbox from the snapshot instead"
            raise ConflictError("a sandbox with a writable volume cannot be rolled back", hint=hint)
        for mount in record.volumes:
            present = _by_path((await lease.get(record.snapshot_id)).manifest)[mount.path]
            if _by_path(target).get(mount.path) != present:
                raise ConflictError(
                    f"the snapshot does not have the volume {mount.name} as it is now at {mount.path!r}"
                )

    async def sync(self, record: Record, vm: RunningVm | None) -> bool:
        """Before a VM is stopped. False if its guest may have left writes to a volume in its memory."""
        try:
            if vm and record.written_paths:
                await vm.while_alive(vm.envd.sync())
        except GuestError as error:
            log.warning("sandbox %s did not sync its volumes: %s", record.id, error)
            return False
        return True

    async def give_back(self, record: Record) -> str | None:
        """Ends its VMM if it writes to any. Returns how the host has lost what it wrote, if it has."""
        plugin, loss, layer_ids = self._volumes(), None, set(record.uppers.values())
        async with self._catalog.lease() as lease:
            with self._keeping_unsaved(record, layer_ids):
                if record.uppers:
                    await self._launcher.end_vmm(record.id)
                for mount in record.volumes:
                    try:
                        disk = None if mount.read_only else await self._last_disk(record, mount, lease)
                    except (DamagedError, NotFoundError) as error:
                        log.error("the volume %s loses what sandbox %s wrote: %s", mount.name, record.id, error)
                        disk, loss = None, f"what it wrote to the volume {mount.name} is damaged on the host"
                    layer_ids.update(layer.id for layer in disk or ())
                    await plugin.unmount(_mounter(record), mount, disk, lease)
        return loss

    @contextmanager
    def _keeping_unsaved(self, record: Record, layer_ids: set[str]) -> Iterator[None]:
        try:
            yield
        except AgentenvError as error:
            if record.uppers:
                self._catalog.unsaved.setdefault(record.id, set()).update(layer_ids)
                self._failures[record.id] = record, error
            raise
        self._catalog.unsaved.pop(record.id, None)
        self._failures.pop(record.id, None)

    def _check_saved(self, team: str, names: Collection[str]) -> None:
        for record, error in self._failures.values():
            for mount in record.volumes:
                if record.team == team and mount.name in names and not mount.read_only:
                    message = f"the host cannot yet save what sandbox {record.id} wrote to the volume {mount.name}"
                    raise UnavailableError(f"{message}: {error.message}", hint=error.hint)

    async def _last_disk(self, record: Record, mount: Mount, lease: Lease) -> Layers:
        disk = _by_path((await lease.get(record.snapshot_id)).manifest)[mount.path].disk
        await self._storage.check_layers(disk)
        if upper_id := record.uppers.get(mount.path):
            disk += await self._storage.salvage_disk(upper_id)
            await lease.keep([layer.id for layer in disk])
        return disk

    def _volumes(self, refusal: Callable[..., Exception] = ConflictError) -> Volumes:
        if not self._plugin:
            raise refusal("volumeMounts is not supported on this host", hint="install the plugin volumes")
        return self._plugin


def _mounter(record: Record) -> Mounter:
    return Mounter(record.id, record.team, record.metadata)


def _by_path(manifest: Manifest) -> Mapping[str, Drive]:
    return {drive.mount_path: drive for drive in manifest.drives}
