"""Gives a slot its network, jail, disks and VMM. The pool takes the first steps ahead, and a start takes the rest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from agentenv_host.plugin import network, vmm
from agentenv_host.plugin.jailer import ManagedJail
from agentenv_host.plugin.manifest import Manifest, Platform, Size
from agentenv_host.plugin.network_extension import Egress
from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.plugin.storage import Attachment
from agentenv_host.plugin.supervisor import Bind, Limits, Process
from agentenv_host.state.config import Config
from agentenv_host.state.ids import new_id
from agentenv_host.state.metrics import phase
from agentenv_host.vm.backends import Backends
from agentenv_host.vm.guest_files import Guest
from agentenv_host.vm.memory_image import MemoryImage, choose_image
from agentenv_host.vm.running import VMM_TIMEOUT_S, attach_and_thaw
from agentenv_host.vm.slots import Slot, SlotTable, VmResources
from agentenv_host.vm.spec import VmSpec
from agentenv_host.vm.teardown import Teardown

VMM_OWN_BYTES = 256 << 20
VMM_OWN_TASKS = 128

KERNEL_ARGUMENTS = (
    *("console=ttyS0", "quiet", "panic=-1"),
    "init_on_alloc=0",  # or the guest would write to each page just before its balloon gives that up
    "swiotlb=noforce",  # or a guest with over 3 GiB sets 64 MiB aside for bounce buffers, which virtio does not use
    f"agentenv.address={network.GUEST_ADDRESS}/{network.PREFIX_LENGTH}",
    f"agentenv.gateway={network.GATEWAY_ADDRESS}",
)


class Provisioner:
    def __init__(self, backends: Backends, slots: SlotTable, teardown: Teardown, config: Config) -> None:
        self._backends = backends
        self._slots = slots
        self._teardown = teardown
        self._config = config
        self.starts_vmms_ahead = backends.vmm.starts_ahead
        self.renames_vmms = backends.supervisor.has_aliases

    def suits_waiting_vmms(self, platform: Platform) -> bool:
        """They are of the version that new VMs boot on."""
        return self._backends.vmm_for(platform) is self._backends.vmm

    @asynccontextmanager
    async def released_on_failure(self, slot: Slot) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self._teardown.release(slot)
            raise

    @asynccontextmanager
    async def bare_slot(self, vm_id: str, platform: Platform) -> AsyncIterator[Slot]:
        slot = await self._slots.claim(vm_id, platform)
        try:
            yield slot
        finally:
            await self._teardown.release(slot)

    async def new_slot(self, vm_id: str, platform: Platform) -> VmResources:
        with phase("slot"):
            slot = await self._slots.claim(vm_id, platform)
        async with self.released_on_failure(slot):
            with phase("network"):
                return VmResources(
                    slot, await self._backends.network.attach(slot.number, self._backends.jailer.uid_of(slot.number))
                )

    async def assign(self, resources: VmResources, vm_id: str, platform: Platform) -> None:
        if (slot := Slot(resources.slot.number, vm_id, platform)) != resources.slot or not resources.is_recorded:
            with phase("slot"):
                if resources.jail and slot.unit != (unit := resources.slot.unit):  # first, so that either name ends it
                    await self._backends.supervisor.add_alias(unit, slot.unit, resources.jail.process, vm_id)
                await self._slots.reassign(slot)
            resources.slot, resources.is_recorded = slot, True

    async def wipe(self, used: VmResources, disk_bytes: int) -> VmResources | None:
        """Its VMM has ended. Gives the slot with its network and a blank disk, unless the network cannot be kept."""
        await self._backends.jail_of(used.slot).wipe()
        if not await self._backends.network.wipe(used.slot.number):
            return None
        blank_disk = await self._backends.storage.recycle(used.slot.number, disk_bytes)
        slot = replace(used.slot, vm_id=new_id())
        return VmResources(slot, used.namespace, used.egress, blank_disk, is_recorded=False)

    async def open_egress(self, resources: VmResources, egress: Egress | None) -> None:
        if egress and (egress.diversion or egress.policy != resources.egress):
            with phase("egress"):
                await self._backends.set_egress(resources.slot, egress)
            resources.egress = egress.policy

    async def add_blank_disk(self, resources: VmResources, size_bytes: int) -> None:
        with phase("disks"):
            resources.blank_disk = await self._backends.storage.prepare_disk(resources.slot.number, size_bytes)

    async def start_vmm_ahead(self, resources: VmResources, size: Size) -> None:
        """With the devices and limits that it is likely to need, since changing those takes time too."""
        await self.assign(resources, resources.slot.vm_id, resources.slot.platform)
        slot, jail = resources.slot, self._create_jail(resources, size)
        if resources.blank_disk:
            tools = await self._backends.storage.attach_all(slot.number, [_tools_of(slot)])
            disks = [Bind(resources.blank_disk, vmm.ROOT_DISK, writable=True), *tools]
            with suppress(FileNotFoundError):  # the block server has removed it, so the start makes another
                await jail.expose_all(disks, only_block_devices=True)
        async with self._vmm_phase():
            await self._backends.vmm.start_ahead(jail)

    async def load_ahead(self, resources: VmResources, snapshot: Snapshot, size: Size) -> None:
        jail = await self._fill_jail(resources, snapshot.manifest, size, MemoryImage.whole(snapshot))
        machine = resources.slot.platform.machine(size, snapshot.manifest.drives)
        async with self._vmm_phase():
            await self._backends.vmm.load_ahead(jail, machine, snapshot.vmm_state or b"")
        resources.loaded_id = snapshot.id

    async def image_for(self, spec: VmSpec, snapshot: Snapshot, platform: Platform) -> MemoryImage:
        limit_mib = (
            self._config.sandboxes.max_memory_patch_mib if self._backends.vmm_for(platform).patches_memory else 0
        )
        return await choose_image(spec, snapshot, self._backends.storage, limit_mib << 20)

    async def start_vm(
        self, resources: VmResources, spec: VmSpec, memory: MemoryImage | Guest
    ) -> tuple[vmm.Vm, Process]:
        """Takes the steps that are left. A VMM that has died waiting, or cannot run this memory, is replaced."""
        platform, disks = resources.slot.platform, spec.snapshot.manifest
        provider, machine = self._backends.vmm_for(platform), platform.machine(spec.size, disks.drives)
        is_loaded = (
            spec.restored is spec.snapshot and resources.loaded_id == spec.snapshot.id and not resources.is_stale
        )
        is_unfit = (resources.loaded_id and not is_loaded) or not self.suits_waiting_vmms(platform)
        if resources.jail and (is_unfit or resources.jail.process.has_ended):
            await self._backends.supervisor.end(resources.slot.unit)
            await resources.jail.remove()
            await self._backends.storage.release(resources.slot.number)
            resources.jail = resources.loaded_id = None
        if resources.jail and resources.loaded_id:
            async with self._vmm_phase():
                return await attach_and_thaw(provider, resources.jail, machine), resources.jail.process
        jail = await self._fill_jail(resources, disks, spec.size, memory)
        async with self._vmm_phase():
            if isinstance(memory, Guest):
                return await provider.boot(jail, machine, KERNEL_ARGUMENTS), jail.process
            state = memory.snapshot.vmm_state or b""
            if not memory.patch:
                return await provider.restore(jail, machine, state), jail.process
            await provider.load_patched(jail, machine, state, memory.patch)
            return await attach_and_thaw(provider, jail, machine), jail.process

    @asynccontextmanager
    async def _vmm_phase(self) -> AsyncIterator[None]:
        with phase("vmm"):
            async with asyncio.timeout(VMM_TIMEOUT_S * self._config.agent.timeout_scale):
                yield

    async def _fill_jail(
        self, resources: VmResources, disks: Manifest, size: Size, memory: MemoryImage | Guest
    ) -> ManagedJail:
        """Returns the jail with all in it that the VMM is to open: the disks, and a memory image or a kernel."""
        with phase("disks"):
            jail = resources.jail or self._create_jail(resources, size)
            files, attachments = [], _disks_of(resources.slot, disks)
            if isinstance(memory, Guest):
                files = [Bind(memory.kernel, vmm.KERNEL, False), Bind(memory.initramfs, vmm.INITRAMFS, False)]
            else:
                layers, writable = memory.layers, self._backends.vmm.opens_memory_for_writing
                attachments.insert(0, Attachment(vmm.MEMORY_IMAGE, layers, memory_key=memory.key, writable=writable))
            await jail.expose_all(files + await self._backends.storage.attach_all(resources.slot.number, attachments))
            await jail.apply_changes(self._limits(size))
        return jail

    def _create_jail(self, resources: VmResources, size: Size) -> ManagedJail:
        resources.jail = self._backends.jail_of(resources.slot)
        resources.jail.create(resources.namespace, self._limits(size))
        return resources.jail

    def _limits(self, size: Size) -> Limits:
        return Limits(
            processors=size.cpu_count + 1,  # one for the VMM's devices
            # A capture copies the guest's pages to a tmpfs, and those count for the VMM that wrote them.
            memory_bytes=int((size.memory_mib << 20) * 2.1) + VMM_OWN_BYTES,
            tasks=size.cpu_count + VMM_OWN_TASKS,
            disk_bytes_per_s=self._config.sandboxes.disk_mib_per_s << 20,
            disk_requests_per_s=self._config.sandboxes.disk_requests_per_s,
        )


def _tools_of(slot: Slot) -> Attachment:
    return Attachment(vmm.TOOLS_DISK, slot.platform.tools)


def _disks_of(slot: Slot, manifest: Manifest) -> list[Attachment]:
    disks = [Attachment(vmm.ROOT_DISK, manifest.disk, drive=0, writable=True), _tools_of(slot)]
    for index, (place, drive) in enumerate(zip(slot.platform.places(manifest.drives), manifest.drives, strict=True), 1):
        writable = not drive.read_only
        disks.append(
            Attachment(vmm.drive_path(place), drive.disk, drive=index if writable else None, writable=writable)
        )
    return disks
