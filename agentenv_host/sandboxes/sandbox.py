"""One sandbox and its transitions. Whoever calls one of them holds the sandbox's lock."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.errors import (
    AgentenvError,
    BusyError,
    CapacityError,
    ConflictError,
    DamagedError,
    GuestError,
    HostError,
    NotFoundError,
    WorkloadError,
)
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.network_extension import Fields
from agentenv_host.plugin.sandboxes import Ending, Reason, Summary
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.startup import Starter, Starting
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.supervisor import Line
from agentenv_host.sandboxes import blame, lifecycle
from agentenv_host.sandboxes.endings import Endings, explain
from agentenv_host.sandboxes.events import Events
from agentenv_host.sandboxes.lifecycle import Event, State
from agentenv_host.sandboxes.mounts import Mounts
from agentenv_host.sandboxes.outboxes import Outboxes
from agentenv_host.sandboxes.ownership import Ownership
from agentenv_host.sandboxes.quotas import Quotas
from agentenv_host.sandboxes.records import Record, RecordStore, Used
from agentenv_host.sandboxes.reviews import Reviews
from agentenv_host.sandboxes.usage import Traffic, UsageHistory
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.vm.capacity import Claim
from agentenv_host.vm.capture import Captured, Capturer, Lineage
from agentenv_host.vm.exit_reason import GuestCrashError
from agentenv_host.vm.launcher import Launcher
from agentenv_host.vm.running import RunningVm
from agentenv_host.vm.spec import VmSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SandboxServices:
    """What every sandbox uses, in one object, since there may be very many sandboxes."""

    launcher: Launcher
    capturer: Capturer
    catalog: Catalog
    records: RecordStore
    endings: Endings
    events: Events
    outboxes: Outboxes
    reviews: Reviews
    quotas: Quotas
    ownership: Ownership
    starter_for: Callable[[Starting], Starter | None]
    mounts: Mounts


class Sandbox:
    def __init__(self, services: SandboxServices, record: Record, vm: RunningVm | None = None) -> None:
        self._services = services
        self.record = record
        self.vm = vm
        self.lock = asyncio.Lock()
        self.usage = UsageHistory()
        self.traffic = Traffic()
        self.next_transition: asyncio.Future[None] | None = None
        self._unrecorded_state: State | None = None
        """A transient state, or GONE. At rest, only the record says what it is."""

    @property
    def state(self) -> State:
        return self._unrecorded_state or self.record.state

    def summary(self) -> Summary:
        return self.record.summary(self.state)

    # Starting.

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """The block gives it a VM and saves its record. If the block fails, or gives it none, it is gone."""
        self._unrecorded_state = State.STARTING
        self._services.events.publish(self.summary(), None)
        try:
            yield
        except BaseException:
            if self.vm:
                await self._stop_vm("it could not be recorded")
            raise
        finally:
            self._enter(None if self.vm else State.GONE)

    def attach(self, vm: RunningVm, spec: VmSpec) -> None:
        """Its first VM. Its timeout begins now."""
        self.vm, self.record = vm, self._record_running_on(vm, spec, self.record.policy.timeout_s)
        if not vm.slot.platform.takes_disks:  # nodes of the first release must be able to read its record
            self.record = self.record.changed(template_version=None)

    async def resume(self, timeout_s: int, size: Size, *, boot: bool) -> None:
        proposal = self.record.changed(size=size).proposal("resume", timeout_s)
        counted = self._services.quotas.starting(self.record.id, self.record.team, size, is_new=False)
        async with self._restoring(Event.RESUME, size, boot=boot), self._services.reviews.approval(proposal), counted:
            await self._services.ownership.lock(self.record)
            await self._restart(size, timeout_s, boot=boot)
        log.info("sandbox %s is resumed", self.record.id)

    async def wake(self, replacing: Claim | None = None) -> None:
        """Does nothing unless it is hibernated."""
        if self.state is not State.HIBERNATED:
            return
        try:
            async with self._restoring(Event.WAKE, self.record.size, boot=False):
                await self._restart(self.record.size, None, boot=False, replacing=replacing)
        except ConflictError as error:
            raise ConflictError(error.message, hint='pause it, then resume it with "memory": false') from error

    async def _restart(
        self, size: Size, timeout_s: float | None, *, boot: bool, replacing: Claim | None = None
    ) -> None:
        """From its own snapshot. Without a timeout it keeps the deadline that it has."""
        launcher, starter = self._services.launcher, self._services.starter_for(self.record.starting("restart"))
        async with self._services.catalog.lease() as lease, AsyncExitStack() as undo:
            spec = self.record.changed(size=size).vm_spec(await self._own_snapshot(lease), boot=boot, starter=starter)
            vm = await launcher.admit_and_start(spec, returning=timeout_s is None, replacing=replacing)
            undo.push_async_callback(launcher.stop, vm, self._not_found("it could not be recorded"))
            record = self._record_running_on(vm, spec, timeout_s)
            await self._services.ownership.claim(self.record)
            # Durably, or a power cut could turn its clock back and no client would know.
            await self._save(record, durable=True)
            undo.pop_all()
            self.vm, self.record = vm, record

    def _record_running_on(self, vm: RunningVm, spec: VmSpec, timeout_s: float | None) -> Record:
        self.traffic.changed_at = time.monotonic()
        return self.record.changed(
            paused=False,
            released=False,
            hibernated=False,
            slot=vm.slot.number,
            size=spec.size,
            resumed_at=time.time() if self.record.paused else self.record.resumed_at,
            end_at=self.record.end_at if timeout_s is None else time.time() + timeout_s,
            memory_snapshot_id=spec.restored.id if spec.restored else None,
            io_error=blame.after_start(self.record, spec),
            uppers=vm.uppers,
        )

    # Capturing.

    async def capture(self, lease: Lease, *, memory: bool) -> Captured:
        """A sandbox without a VM already is a snapshot, and gives that."""
        if not memory:
            await self.wake()
        if not self.vm:
            if self.record.paused_with_memory and not memory:
                raise ConflictError("a sandbox paused with its memory has not synced its disk", hint="resume it first")
            return Captured(await self._checked_snapshot(lease), self._lineage(), 0)
        async with self._capturing(Event.CAPTURE):
            capturer, defaults = self._services.capturer, self.record.defaults
            async with capturer.capture(self.vm, self._lineage(), defaults, lease, memory=memory) as captured:
                await self._services.launcher.check_layers(manifest := captured.snapshot.manifest)
                await self.update(
                    snapshot_id=captured.lineage.disk,
                    memory_snapshot_id=captured.lineage.memory,
                    io_error=await self.io_error(),
                    uppers=await self._services.launcher.uppers_of(self.vm.slot, manifest, self.record.written_paths),
                )
        return captured

    async def pause(self, *, memory: bool, require_healthy: bool = False) -> Captured:
        await self._services.launcher.ensure_ended(self.record.id)
        if self.state is State.HIBERNATED and memory:
            async with self._services.catalog.lease() as lease:
                captured = await self.capture(lease, memory=True)
            await self._pause_hibernated()
            return captured
        await self.wake()
        async with self._capturing(Event.PAUSE):
            if require_healthy and not await self._running().envd.is_healthy():
                raise BusyError("the guest's envd is not answering", hint="try again, or pause without that condition")
            return await self._capture_and_stop("it is paused", memory=memory, paused=True, end_at=time.time())

    async def hibernate(self, why: str) -> None:
        async with self._capturing(Event.HIBERNATE):
            reason = f"it was hibernated because {why}, and its next request wakes it"
            await self._capture_and_stop(reason, memory=True, hibernated=True)
        log.info("sandbox %s is hibernated: %s", self.record.id, why)

    async def _capture_and_stop(self, reason: str, *, memory: bool, **fields: Any) -> Captured:
        capturer, vm, defaults = self._services.capturer, self._running(), self.record.defaults
        if memory:  # such a capture hardly waits for a sync, and a later kill would lose what is left in memory
            await self._services.mounts.sync(self.record, vm)
        async with self._services.catalog.lease() as lease:
            async with capturer.capture(vm, self._lineage(), defaults, lease, memory=memory, last=True) as captured:
                await self._services.launcher.check_layers(captured.snapshot.manifest)
                await self._record_as(captured.snapshot, io_error=await self.io_error(), **fields)
            await self._stop_vm(reason)
        return captured

    async def roll_back(self, snapshot: Snapshot, lease: Lease, *, boot: bool) -> None:
        """A paused sandbox stays paused. A running one whose new VM fails to start is left paused.

        Between its two VMs it is hibernated, so if the agent dies there, or the host has no room for the second, its
        next request finishes the rollback.
        """
        manifest = snapshot.manifest
        await self._services.mounts.check_rollback(self.record, manifest, lease)
        self._services.launcher.check_can_start(manifest, manifest.size, boot=boot)
        if boot and manifest.memory:
            if self.state is State.PAUSED:
                raise ConflictError("the sandbox is paused", hint='roll it back, then resume it with "memory": false')
            whole_id = snapshot.id
            snapshot = await lease.add(lambda lookup: lookup(whole_id).changed(memory=None))
        await self._services.launcher.check_layers(snapshot.manifest)
        if self.state is State.PAUSED:
            await self._services.ownership.claim(self.record)
            await self._record_as(snapshot, io_error=None, released=False)
            self._services.ownership.notice(self.record.id)
            return
        claim = self.vm.claim if self.vm else None
        if self.state is State.HIBERNATED:
            await self._record_as(snapshot, io_error=None)
        else:
            with self._transition(Event.REWIND):
                await self._record_as(snapshot, io_error=None, hibernated=True)
                await self._stop_vm("it was rolled back to a snapshot", keep_claim=True)
        try:
            await self.wake(replacing=claim)
        except BaseException as error:
            if claim:
                self._services.launcher.release_claim(claim)
            if isinstance(error, CapacityError):
                log.info("sandbox %s is rolled back, and stays hibernated: %s", self.record.id, error)
                return
            if self.state is State.HIBERNATED:
                await self._pause_hibernated()
            raise

    # Ending.

    async def kill(self, reason: Reason, detail: str) -> None:
        await self._services.launcher.ensure_ended(self.record.id)
        await self._services.ownership.claim(self.record)
        if self.record.volumes:
            await self.set_released(False)
            if not await self._services.mounts.sync(self.record, self.vm):
                detail += ", and its volumes have only what its guest had flushed"
        if self.vm and self.vm.process.has_ended:  # and the registry's watcher is waiting for the lock
            await self.end_after_exit()
        else:
            await self.end(Ending(reason, detail, await self.io_error() or await self._loss()))

    async def end_after_exit(self) -> Ending:
        """Its VM has stopped by itself."""
        vm = self._running()
        return await self.end(*await self._services.launcher.explain_exit(vm.slot, vm.vmm))

    async def end(self, ending: Ending, console: Sequence[Line] = ()) -> Ending:
        record, loss = self.record.changed(used=self._used()), None
        if record.volumes and not record.released:  # a released one has ended on another node, which has newer disks
            loss = await self._services.mounts.give_back(record)
        ending = dataclasses.replace(ending, io_error=ending.io_error or record.io_error or loss)
        event, durable = self._services.outboxes.killed(record, ending), not self.vm or bool(record.volumes)
        await self._services.endings.replace(record, ending, console, durable=durable, also=event)
        await self._go(explain(ending), ending)
        return ending

    async def forget(self) -> None:
        """Another node has it."""
        await self._services.records.delete(self.record.id)
        await self._go("it has moved to another node", None)

    async def _go(self, reason: str, ending: Ending | None) -> None:
        self._enter(lifecycle.after(self.state, Event.KILL), ending)
        if self.vm:
            await self._stop_vm(reason)
        else:
            self._services.catalog.changed.set()

    # Changing its record.

    async def on_disk_fault(self, fault: DiskFault) -> None:
        if fault.fatal:
            await self.end(Ending(Reason.IO_ERROR, fault.what, fault.what))
        elif self.record.io_error != fault.what:
            log.warning("sandbox %s has had an I/O error: %s", self.record.id, fault.what)
            self.record = self.record.changed(io_error=fault.what)  # whether or not the disk has room to say so
            await self.update(durable=False)

    async def set_egress(self, egress: EgressPolicy, fields: Fields) -> None:
        launcher, before = self._services.launcher, self.record
        network = await launcher.extensions.accept(fields, egress, before.network)
        if self.vm:
            await launcher.prepare_guest(self.vm, before.identity, network)
        await self.update(egress=egress, network=network)
        if self.vm:
            try:
                await launcher.set_egress(self.vm, egress, network)
            except BaseException:
                await self.update(egress=before.egress, network=before.network)
                raise

    async def release(self) -> None:
        """Let other nodes take it, if it is paused and stored."""
        if await self._services.ownership.can_release(self.record):
            await self.set_released(True)
            await self._services.ownership.offer(self.record.for_other_nodes())

    async def set_released(self, released: bool) -> None:
        """Without asking the cluster."""
        if self.record.released != released:
            await self._services.records.save(record := self.record.changed(released=released), durable=True)
            self.record = record

    async def update(self, *, durable: bool = True, **fields: Any) -> None:
        record = self.record.changed(**fields)
        await self._services.ownership.offer(record.for_other_nodes())
        await self._save(record, durable=durable)
        self.record = record

    async def _save(self, record: Record, *, durable: bool) -> None:
        event = self._services.outboxes.changed(self.record, record)
        await self._services.records.save(record, durable=durable, also=event)

    async def _pause_hibernated(self) -> None:
        """It has no VM, so only its record changes."""
        await self.update(paused=True, hibernated=False, end_at=time.time())
        self._publish(State.HIBERNATED)

    async def _record_as(self, snapshot: Snapshot, **fields: Any) -> None:
        """From here the sandbox is that snapshot, and a VM that it still has is a leftover."""
        manifest = snapshot.manifest
        with suppress(AgentenvError):  # not every provider keeps them
            if (connections := await self.connections()).entries:
                fields["connections"] = connections
        await self.update(
            snapshot_id=snapshot.id,
            memory_snapshot_id=None,
            slot=None,
            uppers={},
            used=self._used(),
            size=manifest.size,
            disk_mib=manifest.disk_mib,
            paused_with_memory=manifest.memory is not None,
            **fields,
        )

    # Failures, and whose they are.

    @asynccontextmanager
    async def _restoring(self, event: Event, size: Size, *, boot: bool) -> AsyncIterator[None]:
        lifecycle.after(self.state, event)  # this refusal, and that of another size, are the client's own doing
        try:
            with self._transition(event):
                yield
        except WorkloadError as error:
            if await self._services.catalog.is_templates_capture(self.record.snapshot_id):  # after a rollback
                await self.note_unusable(error)
                raise blame.without_workload(error) from error
            if not boot:
                await self.note_unusable(None)
            if isinstance(error, GuestCrashError):
                await self.end(error.ending, error.console)
                raise await self._services.endings.not_found(self.record.id) from error
            raise blame.given(self.record.io_error, error) from None
        except AgentenvError as error:
            if isinstance(error, blame.HOST_ERRORS) or (isinstance(error, ConflictError) and size == self.record.size):
                await self.note_unusable(error)
            raise

    @asynccontextmanager
    async def _capturing(self, event: Event) -> AsyncIterator[None]:
        try:
            with self._transition(event):
                yield
        except (GuestError, HostError) as error:
            if not self.vm or isinstance(error, BusyError):
                raise
            if isinstance(error, DamagedError):
                await self.note_unusable(error)
                raise
            if not await self.vm.is_ending():
                raise blame.given(await self.io_error(), error) from None
            ending = await self.end_after_exit()
            if ending.host_fault:
                raise HostError(f"{error.message}, and {explain(ending)}") from error
            raise await self._services.endings.not_found(self.record.id) from error

    async def note_unusable(self, error: AgentenvError | None) -> None:
        """The host could not use its snapshot or, with None, it could after all."""
        if (io_error := blame.after_attempt(self.record.io_error, error)) != self.record.io_error:
            try:
                await self._services.records.save(record := self.record.changed(io_error=io_error), durable=True)
                self.record = record
            except AgentenvError as failure:
                log.error("cannot record what happened to sandbox %s: %s", self.record.id, failure)

    async def _own_snapshot(self, lease: Lease) -> Snapshot:
        try:
            return await lease.get(self.record.snapshot_id)
        except NotFoundError:
            raise DamagedError("the sandbox's snapshot is missing from the database") from None

    async def _checked_snapshot(self, lease: Lease) -> Snapshot:
        try:
            await self._services.launcher.check_layers((snapshot := await self._own_snapshot(lease)).manifest)
        except DamagedError as error:
            await self.note_unusable(error)
            raise
        return snapshot

    async def _loss(self) -> str | None:
        """Of a sandbox without a VM, whether or not anybody has noticed."""
        try:
            if not self.vm:
                async with self._services.catalog.lease() as lease:
                    await self._services.launcher.check_layers((await self._own_snapshot(lease)).manifest)
        except HostError as error:
            return blame.after_attempt(None, error)
        return None

    # Shared steps.

    async def io_error(self) -> str | None:
        fault = await self._services.launcher.disk_fault(self.vm.slot) if self.vm else None
        return fault.what if fault else self.record.io_error

    async def connections(self) -> ConnectionLog:
        earlier = self.record.connections or ConnectionLog()
        present = await self._services.launcher.connections(self.vm) if self.vm else ConnectionLog()
        return earlier.plus(present.entries, present.omitted)

    def _used(self) -> Used | None:
        """By all its VMs. Nobody knows that of one which ended while no agent ran."""
        if not self.vm:
            return self.record.used if self.record.slot is None else None
        self.vm.measure_cpu()
        return (self.record.used or Used()).plus(self.vm.cpu_s, self.vm.peak_memory_bytes())

    async def _stop_vm(self, reason: str, *, keep_claim: bool = False) -> None:
        vm, self.vm = self._running(), None
        await self._services.launcher.stop(vm, self._not_found(reason), keep_claim=keep_claim)

    def _not_found(self, reason: str) -> str:
        return f"sandbox {self.record.id} was not found: {reason}"

    def _running(self) -> RunningVm:
        assert self.vm, f"a sandbox that is {self.state} has no VM"
        return self.vm

    def _lineage(self) -> Lineage:
        record = self.record
        return Lineage(record.snapshot_id, record.memory_snapshot_id, record.template_version and record.id)

    @contextmanager
    def _transition(self, event: Event) -> Iterator[None]:
        self._enter(lifecycle.after(self.state, event))
        try:
            yield
        finally:
            self._enter(None)

    def _enter(self, state: State | None, ending: Ending | None = None) -> None:
        before, self._unrecorded_state = self.state, state
        if awaited := self.next_transition:
            self.next_transition = None
            awaited.set_result(None)
        self._publish(before, ending)

    def _publish(self, before: State, ending: Ending | None = None) -> None:
        self._services.events.publish(self.summary(), before, ending)
        self._services.ownership.notice(self.record.id)
