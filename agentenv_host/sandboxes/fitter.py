"""Gives a slot its network, jail, disks and VMM, and takes them away again."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentenv_host import logs, metrics
from agentenv_host.config import Config
from agentenv_host.plugin import network, vmm
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.supervisor import Limits, Process
from agentenv_host.providers import Providers
from agentenv_host.sandboxes.instance import VMM_TIMEOUT_S
from agentenv_host.sandboxes.slots import Slot, SlotTable
from agentenv_host.snapshots.catalog import Snapshot
from agentenv_host.snapshots.manifest import Manifest, Platform, Size
from agentenv_host.snapshots.working_sets import WorkingSets
from agentenv_host.supervisor.jail import VmJail
from agentenv_host.supervisor.users import claim_uid_range
from agentenv_host.templates.guest import Guest

log = logging.getLogger(__name__)

VMM_OWN_BYTES = 256 << 20
VMM_OWN_TASKS = 128
KERNEL_ARGUMENTS = (
    *("console=ttyS0", "quiet", "panic=-1"),
    "init_on_alloc=0",  # or the guest would write to each page just before its balloon gives that up
    f"agentenv.address={network.GUEST_ADDRESS}/{network.PREFIX_LENGTH}",
    f"agentenv.gateway={network.GATEWAY_ADDRESS}",
)


@dataclass
class Berth:
    """A slot on its way to having a VM, with what it has been given so far."""

    slot: Slot
    namespace: Path
    egress: EgressPolicy | None = None
    blank_disk: Path | None = None
    jail: VmJail | None = None
    loaded_id: str | None = None
    """The snapshot that its VMM has loaded, and not yet run."""
    is_stale: bool = False
    """It has waited too long since loading that."""


class Fitter:
    def __init__(
        self, runtime: Path, providers: Providers, slots: SlotTable, config: Config, on_freed: Callable[[], None]
    ) -> None:
        """`on_freed` is called whenever a slot has let go of its layers."""
        self._jails = runtime / "jails"
        self._first_uid = claim_uid_range(runtime)
        self._providers = providers
        self._slots = slots
        self._config = config
        self._on_freed = on_freed
        self.working_sets = WorkingSets()
        self._clearing: set[asyncio.Task[None]] = set()

    # Giving.

    @property
    def starts_vmms_ahead(self) -> bool:
        return self._providers.vmm.starts_ahead

    async def claim(self, sandbox_id: str, platform: Platform) -> Slot:
        return await self._slots.claim(sandbox_id, platform)

    async def new_berth(self, sandbox_id: str, platform: Platform) -> Berth:
        async with AsyncExitStack() as undo:
            with metrics.phase("slot"):
                slot = await self.claim(sandbox_id, platform)
            undo.push_async_callback(self.release, slot)
            with metrics.phase("network"):
                namespace = await self._providers.network.attach(slot.number, self._uid(slot))
            undo.pop_all()
        return Berth(slot, namespace)

    async def assign(self, berth: Berth, sandbox_id: str, platform: Platform) -> None:
        if (slot := replace(berth.slot, sandbox_id=sandbox_id, platform=platform)) != berth.slot:
            with metrics.phase("slot"):
                await self._slots.reassign(slot)
            berth.slot = slot

    async def open_egress(self, berth: Berth, egress: EgressPolicy | None) -> None:
        if egress and egress != berth.egress:
            with metrics.phase("egress"):
                await self._providers.network.set_policy(berth.slot.number, egress)
            berth.egress = egress

    async def add_blank_disk(self, berth: Berth, size_bytes: int) -> None:
        with metrics.phase("disks"):
            berth.blank_disk = await self._providers.storage.prepare_disk(berth.slot.number, size_bytes)

    async def start_vmm_ahead(self, berth: Berth, size: Size) -> None:
        """With the devices and limits that it is likely to need, since changing those takes time too."""
        slot, jail = berth.slot, self._jail_in(berth, size)
        if berth.blank_disk and berth.blank_disk.exists():
            jail.expose(berth.blank_disk, vmm.ROOT_DISK, writable=True)
            tools = await self._providers.storage.attach_read_only(slot.number, slot.platform.tools)
            if tools.is_block_device():
                jail.expose(tools, vmm.TOOLS_DISK)
        async with self._vmm_phase():
            await self._providers.vmm.start_ahead(jail)

    async def load_ahead(self, berth: Berth, snapshot: Snapshot, size: Size) -> None:
        jail, machine = await self._furnish(berth, snapshot, size, None), berth.slot.platform.machine(size)
        async with self._vmm_phase():
            await self._providers.vmm.load_ahead(jail, machine, snapshot.vmm_state or b"")
        berth.loaded_id = snapshot.id

    async def start_vm(
        self, berth: Berth, snapshot: Snapshot, size: Size, booting: Guest | None
    ) -> tuple[vmm.Vm, Process]:
        """Does what is left to do. A VMM that has died waiting, or whose load is of no use, is replaced."""
        provider, machine = self._providers.vmm, berth.slot.platform.machine(size)
        is_misled = berth.loaded_id and (booting or berth.is_stale or berth.loaded_id != snapshot.id)
        if berth.jail and (is_misled or berth.jail.process.has_ended):
            await self._providers.supervisor.end(berth.slot.unit)
            await berth.jail.remove()
            await self._providers.storage.release(berth.slot.number)
            berth.jail = berth.loaded_id = None
        jail = berth.jail if berth.jail and berth.loaded_id else await self._furnish(berth, snapshot, size, booting)
        async with self._vmm_phase():
            if berth.loaded_id:
                await (vm := await provider.attach(jail, machine)).thaw()
            elif booting:
                vm = await provider.boot(jail, machine, KERNEL_ARGUMENTS)
            else:
                vm = await provider.restore(jail, machine, snapshot.vmm_state or b"")
        return vm, jail.process

    @asynccontextmanager
    async def _vmm_phase(self) -> AsyncIterator[None]:
        with metrics.phase("vmm"):
            async with asyncio.timeout(VMM_TIMEOUT_S * self._config.agent.timeout_scale):
                yield

    async def _furnish(self, berth: Berth, snapshot: Snapshot, size: Size, booting: Guest | None) -> VmJail:
        """Returns the jail with all in it that the VMM is to open."""
        with metrics.phase("disks"):
            jail = berth.jail or self._jail_in(berth, size)
            if booting:
                jail.expose(booting.kernel, vmm.KERNEL)
                jail.expose(booting.initramfs, vmm.INITRAMFS)
            else:
                await self._add_memory(jail, berth.slot.number, snapshot)
            await self._add_disks(jail, berth.slot, snapshot.manifest)
            await jail.catch_up(self._limits(size))
        return jail

    async def _add_memory(self, jail: VmJail, number: int, snapshot: Snapshot) -> None:
        layers, write_open = snapshot.manifest.memory_layers, self._providers.vmm.opens_memory_for_writing
        image = await self._providers.storage.attach_memory(number, snapshot.id, layers, write_open=write_open)
        self.working_sets.prefetch(snapshot, image)
        jail.expose(image, vmm.MEMORY_IMAGE, writable=write_open)

    async def _add_disks(self, jail: VmJail, slot: Slot, manifest: Manifest) -> None:
        storage, number = self._providers.storage, slot.number
        jail.expose(await storage.attach_disk(number, 0, manifest.disk), vmm.ROOT_DISK, writable=True)
        jail.expose(await storage.attach_read_only(number, slot.platform.tools), vmm.TOOLS_DISK)
        for place, drive in enumerate(manifest.drives, 1):
            if drive.read_only:
                jail.expose(await storage.attach_read_only(number, drive.disk), vmm.drive_path(place))
            else:
                jail.expose(await storage.attach_disk(number, place, drive.disk), vmm.drive_path(place), writable=True)

    def jail_of(self, slot: Slot) -> VmJail:
        root = self._jails / str(slot.number)
        return VmJail(root, self._uid(slot), slot.unit, slot.sandbox_id, self._providers.supervisor)

    def _jail_in(self, berth: Berth, size: Size) -> VmJail:
        berth.jail = self.jail_of(berth.slot)
        berth.jail.create(berth.namespace, self._limits(size))
        return berth.jail

    def _uid(self, slot: Slot) -> int:
        return self._first_uid + slot.number

    def _limits(self, size: Size) -> Limits:
        return Limits(
            processors=size.cpu_count + 1,  # one for the VMM's devices
            # A capture copies the guest's pages to a tmpfs, and those count for the VMM that wrote them.
            memory_bytes=int((size.memory_mib << 20) * 2.1) + VMM_OWN_BYTES,
            tasks=size.cpu_count + VMM_OWN_TASKS,
            disk_bytes_per_s=self._config.sandboxes.disk_mib_per_s << 20,
            disk_requests_per_s=self._config.sandboxes.disk_requests_per_s,
        )

    # Taking away. If any of it fails the slot stays claimed, and the next start-up tries again.

    async def release(self, slot: Slot, *, keep_unit: bool = False) -> None:
        """Remove whatever the slot has."""
        if keep_unit or await self._end_vmm(slot):
            await self._clear(slot)

    async def vacate(self, slot: Slot) -> None:
        """The same, but return once the VMM has ended. The kernel is slow to delete links and devices."""
        if await self._end_vmm(slot):
            self._in_background(slot, self._clear(slot))

    def abandon(self, slot: Slot) -> None:
        """The same, without waiting at all. For a slot whose id no sandbox has."""
        self._in_background(slot, self.release(slot))

    @property
    def clearing_count(self) -> int:
        return len(self._clearing)

    async def finish_clearing(self) -> None:
        if self._clearing:
            await asyncio.wait(self._clearing)

    def _in_background(self, slot: Slot, work: Coroutine[Any, Any, None]) -> None:
        async def clear() -> None:
            with logs.about(slot.sandbox_id), metrics.operation("clear"):
                await work

        self._clearing.add(task := asyncio.create_task(clear(), context=contextvars.Context()))
        task.add_done_callback(self._clearing.discard)

    async def _end_vmm(self, slot: Slot) -> bool:
        try:
            await self._providers.supervisor.end(slot.unit)
        except (AgentenvError, OSError) as error:
            log.error("cannot end the VMM in slot %d of sandbox %s: %s", slot.number, slot.sandbox_id, error)
            return False
        return True

    async def _clear(self, slot: Slot) -> None:
        try:
            await self.jail_of(slot).remove()
            await self._providers.storage.release(slot.number)
            self._on_freed()
            await self._providers.network.release(slot.number)
            await self._slots.free(slot)
        except (AgentenvError, OSError) as error:
            log.error("cannot clean up slot %d of sandbox %s: %s", slot.number, slot.sandbox_id, error)
