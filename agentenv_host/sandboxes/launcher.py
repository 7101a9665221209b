"""The one way a VM starts, and the one way it ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager

from agentenv_host.capacity import gauges
from agentenv_host.capacity.admission import Admission
from agentenv_host.capacity.balance import Claim
from agentenv_host.ids import new_id
from agentenv_host.metrics import phase
from agentenv_host.plugin import network, vmm
from agentenv_host.plugin.errors import AgentenvError, ConflictError, GuestError, HostError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.proxy import Route
from agentenv_host.plugin.sandboxes import Ending
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.supervisor import Exit, Line, Process
from agentenv_host.providers import Providers
from agentenv_host.sandboxes.envd_client import EnvdClient, Identity, guest_session
from agentenv_host.sandboxes.fitter import Berth, Fitter
from agentenv_host.sandboxes.inquest import verdict
from agentenv_host.sandboxes.instance import VMM_TIMEOUT_S, Instance
from agentenv_host.sandboxes.pool import Likeness, Pool
from agentenv_host.sandboxes.slots import Slot, unit_of
from agentenv_host.snapshots.catalog import Snapshot
from agentenv_host.snapshots.manifest import Drive, Manifest, Platform, Size
from agentenv_host.templates.guest import GuestStore

log = logging.getLogger(__name__)


class Launcher:
    def __init__(
        self, host: Host, providers: Providers, fitter: Fitter, pool: Pool, guests: GuestStore, admission: Admission
    ) -> None:
        self._host = host
        self._providers = providers
        self._fitter = fitter
        self._pool = pool
        self._guests = guests
        self._admission = admission

    def new_id(self, order: Hashable = None) -> AbstractContextManager[str]:
        """For a new sandbox, which is to start in the block. Equal orders are likely to lead to one snapshot."""
        return self._pool.new_id(order)

    async def boot_platform(self, drives: Sequence[Drive] = ()) -> Platform:
        """What a VM booted now would run on."""
        guest = await self._guests.get()
        return Platform(
            vmm=self._providers.vmm.identity(),
            balloon=self._providers.density.balloon(),
            guest=guest.digest,
            tools=guest.tools,
            drives=tuple(drive.read_only for drive in drives),
        )

    @asynccontextmanager
    async def slot_without_vm(self) -> AsyncIterator[Slot]:
        """For a disk that the host itself writes."""
        slot = await self._fitter.claim(new_id(), await self.boot_platform())
        try:
            yield slot
        finally:
            await self.release(slot)

    def check_can_start(self, manifest: Manifest, size: Size, *, boot: bool) -> None:
        layer_format = self._providers.storage.layer_format
        if manifest.layer_format != layer_format:
            raise ConflictError(f"the snapshot's layers are {manifest.layer_format}, and this host's {layer_format}")
        if boot or not manifest.memory:
            return
        theirs, ours = manifest.memory.platform.vmm, self._providers.vmm.identity()
        if (theirs.name, theirs.version) != (ours.name, ours.version):
            reason = f"was made by {theirs.name} {theirs.version}, and this host runs {ours.name} {ours.version}"
        elif theirs.cpu != ours.cpu:
            reason = f"was made on the processor {theirs.cpu}, and this host has {ours.cpu}"
        elif size != manifest.size:
            reason = f"has {manifest.size.cpu_count} vCPU and {manifest.size.memory_mib} MiB, and cannot be resized"
        else:
            return
        raise ConflictError(
            f"cannot restore the snapshot: it {reason}",
            hint='send "memory": false to boot from its disk, as after a power cut',
        )

    async def start(
        self,
        identity: Identity,
        snapshot: Snapshot,
        size: Size,
        *,
        boot: bool,
        egress: network.EgressPolicy | None = None,
        returning: bool = False,
        replacing: Claim | None = None,
    ) -> Instance:
        """Restore the snapshot. If it has no memory, or `boot` is set, boot from its disk instead.

        Without `egress` the guest has no way out. `returning` marks a sandbox that its client believes is running.
        """
        self.check_can_start(snapshot.manifest, size, boot=boot)
        memory = None if boot else snapshot.manifest.memory
        platform = memory.platform if memory else await self.boot_platform(snapshot.manifest.drives)
        claim = Claim(size.memory_mib << 20, snapshot.manifest.disk_mib << 20)
        likeness = Likeness(platform, size, claim.disk, egress, snapshot.id if memory else None) if egress else None
        async with (
            self._admission.starting(claim, returning=returning, replacing=replacing),
            self._pool.berth_for(identity.sandbox_id, platform, likeness) as berth,
            self._quoting_output(berth),
            AsyncExitStack() as undo,
        ):
            with host_failure("start the VM"):
                await self._fitter.open_egress(berth, egress)
                booting = None if memory else await self._guests.get()
                vm, process = await self._fitter.start_vm(berth, snapshot, size, booting)
            instance = self._instance(berth.slot, size, claim, process, vm)
            undo.push_async_callback(self.let_go, instance)
            if not memory:
                with phase("boot"):
                    await instance.while_alive(instance.envd.wait_until_booted())
                    await instance.while_alive(instance.envd.prepare(snapshot.manifest.drives, identity.defaults))
            with phase("greeting"):
                await instance.while_alive(instance.envd.greet(identity))
            if memory:
                claim.initial = gauges.private_bytes(process.pid)
                self._fitter.working_sets.record(snapshot, process.pid)
            undo.pop_all()
        return instance

    @asynccontextmanager
    async def _quoting_output(self, berth: Berth) -> AsyncIterator[None]:
        try:
            yield
        except (GuestError, HostError) as error:
            supervisor = self._providers.supervisor
            if berth.jail and berth.jail.started and (output := await supervisor.last_output(berth.slot.unit)):
                raise type(error)(f"{error.message}; its last output: {output!r}", hint=error.hint) from error
            raise

    async def find(self, slot: Slot) -> Process | None:
        return await self._providers.supervisor.find(slot.unit)

    async def adopt(self, slot: Slot, process: Process, size: Size, disk_mib: int) -> Instance:
        """Take over the VM that an earlier agent started."""
        jail = self._fitter.jail_of(slot)
        jail.process = process
        with host_failure("adopt the VM"):
            async with asyncio.timeout(VMM_TIMEOUT_S * self._host.timeout_scale):
                vm = await self._providers.vmm.attach(jail, slot.platform.machine(size))
                await vm.thaw()  # that agent may have died in the middle of a capture
                if slot.platform.balloon:
                    await vm.resize_balloon(0)
        self._admission.adopt(claim := Claim(size.memory_mib << 20, disk_mib << 20))
        instance = self._instance(slot, size, claim, process, vm)
        instance.capture_lost = True
        return instance

    async def set_egress(self, slot: Slot, egress: network.EgressPolicy) -> None:
        await self._providers.network.set_policy(slot.number, egress)

    async def console(self, sandbox_id: str) -> list[Line]:
        return await self._providers.supervisor.output(unit_of(sandbox_id))

    async def fault_of(self, slot: Slot) -> DiskFault | None:
        try:
            return (await self._providers.storage.faults()).get(slot.number)
        except AgentenvError as error:
            log.error("cannot ask about the disks of sandbox %s: %s", slot.sandbox_id, error)
            return DiskFault("the host's block storage was not answering", fatal=False)

    async def inquest(self, slot: Slot, vm: vmm.Vm | None) -> tuple[Ending, list[Line]]:
        """Why its VM has stopped, and what that last printed. Call before the slot is released."""
        try:
            exit, console = await self._providers.supervisor.exit_of(slot.unit), await self.console(slot.sandbox_id)
        except AgentenvError as error:
            log.error("cannot learn how the VM of sandbox %s ended: %s", slot.sandbox_id, error)
            exit, console = Exit("unknown"), []
        if not vm and exit == Exit("status", 0) and self._providers.vmm.exits_cleanly_on_a_signal:
            exit = Exit("unknown")
        return verdict(exit, await vm.ended_by_guest() if vm else None, await self.fault_of(slot)), console

    async def stop(self, instance: Instance, reason: str, *, keep_claim: bool = False) -> None:
        """`reason` finishes the sentence that open streams end with."""
        instance.route.ended.set_result(f"sandbox {instance.slot.sandbox_id} was not found: {reason}")
        with phase("teardown"):
            await self._fitter.vacate(instance.slot)
        if not keep_claim:
            self.release_claim(instance.claim)
        await self.let_go(instance)

    def release_claim(self, claim: Claim) -> None:
        self._admission.release(claim)

    async def let_go(self, instance: Instance) -> None:
        """Close the agent's connections, and leave the VM as it is."""
        await instance.envd.close()
        await instance.vm.disconnect()

    async def release(self, slot: Slot, *, keep_unit: bool = False) -> None:
        await self._fitter.release(slot, keep_unit=keep_unit)

    def _instance(self, slot: Slot, size: Size, claim: Claim, process: Process, vm: vmm.Vm) -> Instance:
        claim.pid, scale = process.pid, self._host.timeout_scale
        route = Route(lambda: self._providers.network.open_socket(slot.number), asyncio.Future())
        envd = EnvdClient(guest_session(route.open_socket), scale)
        return Instance(slot, size, claim, process, vm, route, envd, scale)
