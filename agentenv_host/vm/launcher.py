"""The one way a VM starts, is adopted and stops."""

import asyncio
import logging
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from agentenv_host.plugin import network, vmm
from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.cpu import Processor
from agentenv_host.plugin.density import Balloon, Density
from agentenv_host.plugin.errors import (
    AgentenvError,
    ConflictError,
    DamagedError,
    GuestError,
    HostError,
    InvalidError,
    SourceError,
    host_failure,
)
from agentenv_host.plugin.manifest import Drive, Manifest, Platform, Size
from agentenv_host.plugin.network_extension import Egress
from agentenv_host.plugin.proxy import Route
from agentenv_host.plugin.sandboxes import Ending
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.supervisor import Exit, Line, Process
from agentenv_host.state.ids import new_id
from agentenv_host.state.metrics import phase
from agentenv_host.vm import host_usage
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.backends import Backends
from agentenv_host.vm.capacity import Claim
from agentenv_host.vm.envd_client import EnvdClient, Identity, NewDisks, guest_session
from agentenv_host.vm.exit_reason import DiskFaultError, GuestCrashError, exit_reason
from agentenv_host.vm.guest_files import Guest, GuestStore
from agentenv_host.vm.memory_image import MemoryImage
from agentenv_host.vm.network_extensions import ByExtension, NetworkExtensions
from agentenv_host.vm.pool import Pool, Reservation, SpareProfile
from agentenv_host.vm.provisioner import Provisioner
from agentenv_host.vm.running import VMM_TIMEOUT_S, RunningVm, attach_and_thaw
from agentenv_host.vm.slots import Slot, VmResources, unit_of
from agentenv_host.vm.spec import VmSpec
from agentenv_host.vm.teardown import Teardown

log = logging.getLogger(__name__)

SPARE_DRIVES = (True,) * 4 + (False,) * 4
"""The block devices that a VM is booted with for drives to come. Whether one is read-only cannot change later."""


@lru_cache(1)
def _roomy_platform(
    identity: vmm.VmmIdentity, processor: Processor | None, balloon: Balloon | None, guest: Guest, can_resize: bool
) -> Platform:
    # With the first release's guest it has no newer field, so that nodes of that release can read it.
    newer = {"takes_disks": can_resize, "processor": processor} if guest.takes_disks else {}
    platform = Platform(vmm=identity, balloon=balloon, guest=guest.digest, tools=guest.tools, drives=SPARE_DRIVES)
    return platform.model_copy(update=newer)


@dataclass(frozen=True)
class Launcher:
    _backends: Backends
    _density: Density
    _guests: GuestStore
    _admission: Admission
    _pool: Pool
    _provisioner: Provisioner
    _teardown: Teardown
    _timeout_scale: float

    @property
    def extensions(self) -> NetworkExtensions:
        return self._backends.extensions

    # Starting.

    def reserve_id(self, key: Hashable = None) -> AbstractContextManager[Reservation]:
        return self._pool.reserve_id(key)

    @asynccontextmanager
    async def admit(
        self, spec: VmSpec, *, returning: bool = False, replacing: Claim | None = None, patient: bool = True
    ) -> AsyncIterator[Claim]:
        """Waits for room. The block calls `start`. `returning` marks a VM that its client believes is running."""
        for snapshot in filter(None, (spec.snapshot, spec.memory_from)):
            self.check_can_start(snapshot.manifest, spec.size, boot=spec.boot)
        await self._teardown.ensure_ended(spec.identity.vm_id)  # the new unit needs the old one's name
        claim = Claim(spec.size.memory_mib << 20, spec.snapshot.manifest.disk_mib << 20)
        async with self._admission.starting(
            claim, returning=returning, replacing=replacing, team=spec.team, patient=patient
        ):
            yield claim

    async def start(self, spec: VmSpec, claim: Claim) -> RunningVm:
        """Restores the snapshot, or boots its disk, and greets the guest. A failure undoes every step."""
        vm_id = spec.identity.vm_id
        try:
            egress = await self.extensions.attach(vm_id, spec.network, spec.egress) if spec.egress else None
            return await self._start(spec, claim, egress)
        except BaseException:
            await self.extensions.detach(vm_id)
            raise

    async def _start(self, spec: VmSpec, claim: Claim, egress: Egress | None) -> RunningVm:
        restored = spec.restored
        memory = restored.manifest.memory if restored else None
        platform = memory.platform if memory else await self.boot_platform(spec.snapshot.manifest.drives)
        if platform.processor not in (None, processor := self._backends.vmm_for(platform).guest_processor()):
            platform = platform.model_copy(update={"processor": processor})
        loadable_id = spec.snapshot.id if restored is spec.snapshot else None
        profile = SpareProfile(platform, spec.size, claim.disk, egress.policy, loadable_id) if egress else None
        async with (
            self._pool.resources_for(spec.identity.vm_id, platform, profile) as resources,
            AsyncExitStack() as undo,
        ):
            async with self._explaining_failure(resources, None, has_workload=bool(restored) and spec.has_been_used):
                with host_failure("start the VM"):
                    await self._provisioner.open_egress(resources, egress)
                    image = await self._provisioner.image_for(spec, restored, platform) if restored else None
                    source = image or await self._guests.get()
                    connection, process = await self._provisioner.start_vm(resources, spec, source)
                vm = self._running(resources.slot, spec.size, claim, process, connection)
                undo.push_async_callback(vm.disconnect)
                vm.uppers = await self.uppers_of(vm.slot, spec.snapshot.manifest, spec.kept_paths)
                if not restored:
                    await vm.while_alive(self._await_boot(vm, spec))
            async with self._explaining_failure(resources, connection, has_workload=spec.has_been_used):
                if spec.has_been_used:
                    vm.expect_workload()
                await vm.while_alive(self._greet(vm, spec))
                await self.prepare_guest(vm, spec.identity, spec.network)
                if spec.starter:
                    await spec.starter.start(vm)
            if not spec.rootless:
                vm.expect_workload()
            if image:
                self._note_restored(vm, image)
            undo.pop_all()
        vm.resources = resources
        return vm

    def _note_restored(self, vm: RunningVm, image: MemoryImage) -> None:
        """A patch counts as growth, so that a reclaim pass takes back what the guest does not need of it."""
        vm.is_patched = image.patch is not None
        patch_bytes = len(image.patch.data) if image.patch else 0
        vm.claim.initial = max(host_usage.private_bytes(vm.process.pid) - patch_bytes, 0)
        self._backends.storage.note_restored(image.key, image.layers, vm.process.pid)

    async def _await_boot(self, vm: RunningVm, spec: VmSpec) -> None:
        with phase("boot"):
            await vm.envd.wait_until_booted()
            if not (await self._guests.get()).takes_disks:
                await vm.envd.prepare(spec.snapshot.manifest.drives, spec.identity.defaults)

    async def _greet(self, vm: RunningVm, spec: VmSpec) -> None:
        manifest, mounted = spec.snapshot.manifest, len(spec.memory_from.manifest.drives) if spec.memory_from else 0
        drives = list(zip(vm.slot.platform.places(manifest.drives), manifest.drives, strict=True))
        needs_no_disk = spec.rootless or spec.restored is spec.snapshot
        disks = None if needs_no_disk else NewDisks(manifest.disk_mib, dict(drives[mounted:]))
        with phase("greeting"), host_failure("give the VM its disk"):
            if spec.memory_from:
                await asyncio.wait_for(vm.vmm.announce_root_size(), VMM_TIMEOUT_S * self._timeout_scale)
            await vm.envd.greet(spec.identity, disks)

    @asynccontextmanager
    async def _explaining_failure(
        self, resources: VmResources, connection: vmm.Vm | None, *, has_workload: bool
    ) -> AsyncIterator[None]:
        """A guest that the host has denied a page or a block looks just like one that is broken, so ask that first."""
        try:
            yield
        except (GuestError, HostError, InvalidError) as error:
            slot, jail = resources.slot, resources.jail
            if isinstance(error, DamagedError) or not (jail and jail.started):
                raise
            if fault := await self.disk_fault(slot):
                if isinstance(error, InvalidError):
                    raise SourceError(f"cannot mount the image: {fault.what}", hint="try again") from error
                raise DiskFaultError(fault, error.message) from error
            if isinstance(error, InvalidError):
                raise
            if has_workload and jail.process.has_ended:
                ending, console = await self.explain_exit(slot, connection)
                if not ending.host_fault:
                    raise GuestCrashError(ending, console) from error
            if output := await self._backends.supervisor.last_output(slot.unit):
                raise type(error)(f"{error.message}; its last output: {output!r}", hint=error.hint) from error
            raise

    async def admit_and_start(
        self, spec: VmSpec, *, returning: bool = False, replacing: Claim | None = None
    ) -> RunningVm:
        async with self.admit(spec, returning=returning, replacing=replacing) as claim:
            return await self.start(spec, claim)

    async def boot_platform(self, drives: Sequence[Drive] = ()) -> Platform:
        """What a VM booted now would run on: with spare drives if it can be given disks later, and these fit."""
        guest, provider = await self._guests.get(), self._backends.vmm
        can_resize = provider.changes_disks and (self._backends.storage.allows_truncate or not provider.truncates_disks)
        identity, processor = provider.identity(), provider.guest_processor()
        roomy = _roomy_platform(identity, processor, self._density.balloon(), guest, can_resize)
        if roomy.has_room_for(drives):
            return roomy
        return roomy.model_copy(update={"drives": tuple(drive.read_only for drive in drives), "takes_disks": False})

    @asynccontextmanager
    async def slot_without_vm(self) -> AsyncIterator[int]:
        """For a disk that the host itself writes."""
        async with self._provisioner.bare_slot(new_id(), await self.boot_platform()) as slot:
            yield slot.number

    def check_can_start(self, manifest: Manifest, size: Size, *, boot: bool) -> None:
        layer_format = self._backends.storage.layer_format
        if manifest.layer_format != layer_format:
            raise ConflictError(f"the snapshot's layers are {manifest.layer_format}, and this host's {layer_format}")
        if boot or not manifest.memory:
            return
        provider = self._backends.vmm_for(platform := manifest.memory.platform)
        theirs, ours, here = platform.vmm, provider.identity(), provider.processor
        if (theirs.name, theirs.version) != (ours.name, ours.version):
            reason = f"was made by {theirs.name} {theirs.version}, and this host runs {ours.name} {ours.version}"
        elif theirs.cpu != ours.cpu:
            reason = f"was made on the processor {theirs.cpu}, and this host has {ours.cpu}"
        elif obstacle := here and platform.processor and here.obstacle_to(platform.processor):
            reason = obstacle
        elif (size.cpu_count, size.memory_mib) != (manifest.size.cpu_count, manifest.size.memory_mib):
            reason = f"has {manifest.size.cpu_count} vCPU and {manifest.size.memory_mib} MiB, and cannot be resized"
        else:
            return
        raise ConflictError(
            f"cannot restore the snapshot: it {reason}",
            hint='send "memory": false to boot from its disk, as after a power cut',
        )

    # Adopting what an earlier agent started.

    async def find(self, slot: Slot) -> Process | None:
        return await self._backends.supervisor.find(slot.unit)

    async def adopt(self, slot: Slot, process: Process, size: Size, disk_mib: int) -> RunningVm:
        jail = self._backends.jail_of(slot)
        jail.process = process
        with host_failure("adopt the VM"):
            async with asyncio.timeout(VMM_TIMEOUT_S * self._timeout_scale):  # that agent may have died in a capture
                provider, machine = self._backends.vmm_for(slot.platform), slot.platform.machine(size)
                connection = await attach_and_thaw(provider, jail, machine, deflating=bool(machine.balloon))
        self._admission.adopt(claim := Claim(size.memory_mib << 20, disk_mib << 20))
        vm = self._running(slot, size, claim, process, connection)
        vm.expect_workload()
        vm.capture_lost = True
        return vm

    def _running(self, slot: Slot, size: Size, claim: Claim, process: Process, connection: vmm.Vm) -> RunningVm:
        claim.pid = process.pid
        route = Route(lambda: self._backends.network.open_socket(slot.number), asyncio.Future())
        envd = EnvdClient(guest_session(route.open_socket), self._timeout_scale)
        return RunningVm(slot, size, claim, process, connection, route, envd, self._timeout_scale)

    # While it runs.

    async def prepare_guest(self, vm: RunningVm, identity: Identity, stored: ByExtension) -> None:
        await self.extensions.prepare_guest(
            identity.vm_id, stored, lambda command: vm.while_alive(vm.envd.run_briefly(identity, command))
        )

    async def set_egress(self, vm: RunningVm, policy: network.EgressPolicy, stored: ByExtension) -> None:
        egress = await self.extensions.attach(vm.slot.vm_id, stored, policy)
        resources, vm.resources = vm.resources, None  # after a failure, nobody knows which policy its slot has
        await self._backends.set_egress(vm.slot, egress)
        vm.resources = resources and replace(resources, egress=egress.policy)
        await self.extensions.detach(vm.slot.vm_id, keeping=stored)

    async def connections(self, vm: RunningVm) -> ConnectionLog:
        return await self._backends.network.connections(vm.slot.number)

    async def console(self, vm_id: str) -> list[Line]:
        return await self._backends.supervisor.output(unit_of(vm_id))

    async def disk_fault(self, slot: Slot) -> DiskFault | None:
        try:
            return await self._backends.storage.fault_of(slot.number)
        except AgentenvError as error:
            log.error("cannot ask about the disks of %s: %s", slot.vm_id, error)
            return DiskFault("the host's block storage was not answering", fatal=False)

    async def uppers_of(self, slot: Slot, manifest: Manifest, paths: Sequence[str]) -> dict[str, str]:
        """The upper layer that each of those drives now writes to."""
        numbers = {drive.mount_path: number for number, drive in enumerate(manifest.drives, 1)}
        return {path: await self._backends.storage.upper_of(slot.number, numbers[path]) for path in paths}

    async def check_layers(self, manifest: Manifest) -> None:
        await self._backends.storage.check_layers(manifest.layers())

    # Ending.

    async def explain_exit(self, slot: Slot, connection: vmm.Vm | None) -> tuple[Ending, list[Line]]:
        """Why its VM has stopped, and what that last printed. Call before the slot is released."""
        try:
            exit, console = await self._backends.supervisor.exit_of(slot.unit), await self.console(slot.vm_id)
        except AgentenvError as error:
            log.error("cannot learn how the VM of %s ended: %s", slot.vm_id, error)
            exit, console = Exit("unknown"), []
        if not connection and exit == Exit("status", 0) and self._backends.vmm.exits_cleanly_on_a_signal:
            exit = Exit("unknown")
        by_guest = await connection.ended_by_guest() if connection else None
        return exit_reason(exit, by_guest, await self.disk_fault(slot)), console

    async def stop(self, vm: RunningVm, message: str, *, keep_claim: bool = False) -> None:
        """Returns once the VMM has ended, or raises. Its open streams end with `message`."""
        vm.route.ended.set_result(message)
        recycle = partial(self._pool.recycle, vm.resources) if vm.resources else None
        async with AsyncExitStack() as undo:
            undo.callback(self.release_claim, vm.claim)
            try:
                with phase("teardown"):
                    await self._teardown.stop(vm.slot, vm.claim, recycle)
            finally:
                await vm.disconnect()
                await self.extensions.detach(vm.slot.vm_id)
            if keep_claim:
                undo.pop_all()

    async def end_vmm(self, vm_id: str) -> None:
        """Ahead of `stop`, and leaves its disks attached."""
        with host_failure("end the VMM"):
            await self._backends.supervisor.end(unit_of(vm_id))

    async def ensure_ended(self, vm_id: str) -> None:
        await self._teardown.ensure_ended(vm_id)

    def release_claim(self, claim: Claim) -> None:
        self._admission.release(claim)
