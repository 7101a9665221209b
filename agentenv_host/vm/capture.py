"""The one way a VM becomes a snapshot.

1. Running: have the guest sync, and flush the disk until little is left for the VMM to flush when it freezes.
2. Frozen: save the VMM's state, copy the changed pages, and switch the disk to a new upper layer.
3. Running again: write the layers and their indexes, make them durable, and add the snapshot.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from agentenv_host.plugin.errors import AgentenvError, GuestError, host_failure
from agentenv_host.plugin.manifest import Defaults, Manifest, Memory, Origin
from agentenv_host.plugin.snapshots import Lease, Lookup, Snapshot
from agentenv_host.plugin.storage import BlockStorage, Layer, Layers
from agentenv_host.plugin.vmm import Capture
from agentenv_host.state.metrics import phase
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.running import VMM_TIMEOUT_S, RunningVm

log = logging.getLogger(__name__)

MAX_FLUSHES = 4
QUICK_FLUSH_S = 0.02
SLOWEST_COPY_MIB_PER_S = 20
SYNC_S, LAST_SYNC_S = 10, 1
"""How long a capture with memory waits for the guest's sync. Without that, reading its disk takes a restore."""


@dataclass(frozen=True)
class Lineage:
    """The snapshots that a running VM's disk and memory are changes to."""

    disk: str
    memory: str | None
    sandbox_id: str | None = None
    """If its captures are to keep the disk that this sandbox started from."""


@dataclass(frozen=True)
class Captured:
    snapshot: Snapshot
    lineage: Lineage
    """What the VM's next capture builds on."""
    freeze_s: float


class Capturer:
    def __init__(self, storage: BlockStorage, admission: Admission, timeout_scale: float) -> None:
        self._storage = storage
        self._admission = admission
        self._scale = timeout_scale

    @asynccontextmanager
    async def capture(
        self,
        vm: RunningVm,
        lineage: Lineage,
        defaults: Defaults,
        lease: Lease,
        *,
        memory: bool = True,
        last: bool = False,
        must_sync: bool = False,
    ) -> AsyncIterator[Captured]:
        """The block must record the snapshot durably. If anything fails, the block included, the guest runs
        on and its next capture is whole. After a `last` capture it stays frozen, to be stopped.
        """
        slot, drives = vm.slot.number, (await lease.get(lineage.disk)).manifest.writable_drives()
        with phase("sync"):
            in_time = await self._sync(vm, None if must_sync or not memory else LAST_SYNC_S if last else SYNC_S)
        with phase("flush"):
            for drive in drives:
                await self._flush(slot, drive)

        async with vm.deflated(), AsyncExitStack() as undo:
            undo.push_async_callback(self._thaw_after_failure, vm)
            frozen_at = time.perf_counter()
            with host_failure("capture the VM"), phase("save"):
                saved = await self._freeze(vm, memory=memory)
            async with AsyncExitStack() as pages:
                if saved:
                    pages.push_async_callback(asyncio.to_thread, saved.pages.close)  # which frees as much memory
                with phase("switch"):
                    for drive in drives:
                        await self._storage.switch_disk(slot, drive)
                    if not last:
                        await self._thaw(vm)
                freeze_s = time.perf_counter() - frozen_at
                with phase("memory"):
                    new_memory = await self._write_memory(saved, lineage, lease) if saved else None
            with phase("seal"):
                sealed = {drive: await self._storage.seal_disk(slot, drive) for drive in drives}

            def build(lookup: Lookup) -> Manifest:
                return _manifest(lookup, lineage, vm, defaults, sealed, new_memory, saved, unsynced=not in_time)

            snapshot = await lease.add(build, saved.state if saved else None)
            yield Captured(snapshot, Lineage(snapshot.id, snapshot.id if memory else lineage.memory), freeze_s)
            undo.pop_all()

        if memory:
            vm.capture_lost = False
        for drive in () if last else drives:
            await self._rebase(slot, drive, snapshot.manifest.disk_of(drive))

    async def _sync(self, vm: RunningVm, allowed_s: float | None) -> bool:
        """With `allowed_s` the guest need not answer. Returns False if it was asked, and did not."""
        if allowed_s is None:
            await vm.while_alive(vm.envd.sync())
        elif vm.slot.platform.takes_disks:  # so that nodes of the first release can still read its guests' manifests
            try:
                await asyncio.wait_for(vm.while_alive(vm.envd.sync()), allowed_s * self._scale)
            except (GuestError, TimeoutError):
                return False
        return True

    async def _flush(self, slot: int, drive: int) -> None:
        for _ in range(MAX_FLUSHES):
            started = time.perf_counter()
            await self._storage.flush_disk(slot, drive)
            if time.perf_counter() - started < QUICK_FLUSH_S * self._scale:
                return

    async def _freeze(self, vm: RunningVm, *, memory: bool) -> Capture | None:
        allowed_s = VMM_TIMEOUT_S + vm.size.memory_mib / SLOWEST_COPY_MIB_PER_S
        async with asyncio.timeout(allowed_s * self._scale):
            await vm.vmm.freeze()
            if not memory:
                return None
            previous_lost, vm.capture_lost = vm.capture_lost, True
            has_room = self._admission.capacity().has_room_to_copy(vm.claim)
            return await (vm.vmm.capture if has_room else vm.vmm.capture_sparingly)(previous_lost=previous_lost)

    async def _thaw(self, vm: RunningVm) -> None:
        with host_failure("let the VM run again"):
            await asyncio.wait_for(vm.vmm.thaw(), VMM_TIMEOUT_S * self._scale)

    async def _thaw_after_failure(self, vm: RunningVm) -> None:
        try:
            await self._thaw(vm)
        except AgentenvError as error:
            log.error("the VM of %s may be left frozen: %s", vm.slot.vm_id, error)

    async def _write_memory(self, saved: Capture, lineage: Lineage, lease: Lease) -> Layer:
        parents = (await lease.get(lineage.memory)).manifest.memory_layers if lineage.memory else ()
        return await self._storage.write_memory(await lease.new_layer_id(), saved.pages, saved.zeros, parents)

    async def _rebase(self, slot: int, drive: int, layers: Layers) -> None:
        """The snapshot stands whether or not this works: the next seal would only report its layers again."""
        try:
            with phase("rebase"):
                await self._storage.rebase_disk(slot, drive, layers)
        except AgentenvError as error:
            log.warning("the disk of slot %d keeps its sealed layers open: %s", slot, error)


def origin_of(sandbox_id: str, disks: Manifest, memory_id: str | None, memory: Manifest | None) -> Origin:
    """Given the snapshots that it builds on. Until its first capture, they are what it started from."""
    if disks.origin and disks.origin.sandbox_id == sandbox_id:
        return disks.origin
    return Origin(
        sandbox_id=sandbox_id, disk=disks.disk, unsynced_id=None if not memory or memory.is_synced else memory_id
    )


def _base_id(parent: Manifest, sandbox_id: str, vm: RunningVm) -> str | None:
    """A sandbox's base is the image that it was started on. Its own captures have no other VM to share with."""
    assert parent.memory
    return parent.memory.base_id if vm.is_patched or parent.is_capture_of(sandbox_id) else parent.memory.layers[-1].id


def _above_known(sealed: Layers, known: set[str]) -> Layers:
    """After a failed rebase a seal repeats old layers. Those under a known one are in the parent, perhaps merged."""
    return sealed[max((count for count, layer in enumerate(sealed, 1) if layer.id in known), default=0) :]


def _manifest(
    lookup: Lookup,
    lineage: Lineage,
    vm: RunningVm,
    defaults: Defaults,
    sealed: Mapping[int, Layers],
    new_memory: Layer | None,
    saved: Capture | None,
    *,
    unsynced: bool,
) -> Manifest:
    parent, restored = lookup(lineage.disk), lookup(lineage.memory) if lineage.memory else None
    known = parent.layer_ids()
    new = {drive: _above_known(layers, known) for drive, layers in sealed.items()}
    drives = tuple(
        drive.model_copy(update={"changes": drive.changes + new.get(number, ())})
        for number, drive in enumerate(parent.drives, 1)
    )
    memory, added_bytes = None, sum(layer.stored_bytes for layers in new.values() for layer in layers)
    if saved and new_memory:
        below = restored.memory_layers if restored else ()
        base_id = _base_id(restored, lineage.sandbox_id, vm) if restored and lineage.sandbox_id else None
        memory = Memory(layers=(*below, new_memory), platform=vm.slot.platform, unsynced=unsynced, base_id=base_id)
        added_bytes += new_memory.stored_bytes + len(saved.state)
    return parent.changed(
        size=vm.size,
        defaults=defaults,
        changes=parent.changes + new[0],
        drives=drives,
        startup=None,
        memory=memory,
        added_bytes=added_bytes,
        origin=origin_of(lineage.sandbox_id, parent, lineage.memory, restored) if lineage.sandbox_id else None,
    )
