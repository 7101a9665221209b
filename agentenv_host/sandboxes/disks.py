"""Gives plugins the root disks of sandboxes and snapshots. `GuestDisks` documents the methods."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

from agentenv_host.plugin.disks import GuestDisk
from agentenv_host.plugin.errors import ConflictError, GuestError, NotFoundError
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import Layers
from agentenv_host.sandboxes import blame, capture
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.templates.build_vm import BuildVms
from agentenv_host.templates.resolver import Resolver
from agentenv_host.templates.single_flight import SingleFlight
from agentenv_host.vm.capture import origin_of

_NAME_ONE = "name a snapshot or template instead"


@dataclass(frozen=True)
class LocalDisks:
    _registry: Registry
    _catalog: Catalog
    _resolver: Resolver
    _vms: BuildVms
    _once: SingleFlight = field(default_factory=SingleFlight)

    def lease(self) -> AbstractAsyncContextManager[Lease]:
        return self._catalog.lease()

    async def of_sandbox(self, sandbox_id: str, lease: Lease) -> GuestDisk:
        async def captured_now() -> tuple[Snapshot, str | None]:
            # Under a lease of its own, since it goes on if its caller leaves.
            async with self._catalog.lease() as own, self._registry.locked(sandbox_id) as sandbox:
                captured = await capture.capture(sandbox, own, memory=not sandbox.vm)
                return await lease.get(captured.snapshot.id), sandbox.record.io_error

        await self._registry.authorize(sandbox_id)
        snapshot, io_error = await self._registry.shielded(captured_now())
        try:
            return GuestDisk(await self._whole(snapshot, lease), snapshot.manifest, io_error)
        except GuestError as error:
            raise blame.given(io_error, error) from None

    async def of_snapshot(self, reference: str, lease: Lease) -> GuestDisk:
        _, snapshot = await self._resolver.find_known(reference, lease)
        return GuestDisk(await self._whole(snapshot, lease), snapshot.manifest)

    async def start_of(self, sandbox_id: str, lease: Lease) -> Layers:
        await self._registry.authorize(sandbox_id)
        async with self._registry.locked(sandbox_id) as sandbox:
            if not (record := sandbox.record).template_version:
                raise ConflictError("an older guest does not keep the disk that it started from", hint=_NAME_ONE)
            manifest = (await lease.get(record.snapshot_id)).manifest
            # Without a VM it is its snapshot, with that one's memory.
            memory_id = record.memory_snapshot_id if sandbox.vm else record.snapshot_id
            restored = (await lease.get(memory_id)).manifest if memory_id else None
        origin = origin_of(sandbox_id, manifest, memory_id, restored)
        if not origin.unsynced_id:
            return origin.disk
        try:
            return await self._whole(await lease.get(origin.unsynced_id), lease)
        except (NotFoundError, GuestError) as error:
            message = f"the guest that it started from had not synced its disk, and cannot now: {error.message}"
            raise ConflictError(message, hint=_NAME_ONE) from error

    async def template_version(self, sandbox_id: str) -> str | None:
        await self._registry.authorize(sandbox_id)
        return (await self._registry.get(sandbox_id)).record.template_version

    def slot(self) -> AbstractAsyncContextManager[int]:
        return self._vms.slot_without_vm()

    async def cached(self, key: str, make: Callable[[], Awaitable[Snapshot]], lease: Lease) -> Snapshot:
        return await self._once.cached(key, make, lease)

    async def _whole(self, snapshot: Snapshot, lease: Lease) -> Layers:
        return (snapshot if snapshot.manifest.is_synced else await self._vms.image_of(snapshot, lease)).manifest.disk
