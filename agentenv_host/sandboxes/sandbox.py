"""One sandbox: its state, record and VM, from its start to its end. Whoever changes them holds its lock."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.errors import AgentenvError, DamagedError, HostError, NotFoundError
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
from agentenv_host.vm.capture import Capturer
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
        self.services = services
        self.record = record
        self.vm = vm
        self.lock = asyncio.Lock()
        self.usage = UsageHistory()
        self.traffic = Traffic()
        self.next_transition: asyncio.Future[None] | None = None
        self.retry_end: Callable[[], Awaitable[object]] | None = None
        """Its VM is dead, and its end could not be recorded. Whoever takes the lock calls this first."""
        self._unrecorded_state: State | None = None
        """A transient state, or GONE. At rest, only the record says what it is."""

    @property
    def state(self) -> State:
        return self._unrecorded_state or self.record.state

    def summary(self) -> Summary:
        return self.record.summary(self.state)

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """The block gives it a VM and saves its record. If the block fails, or gives it none, it is gone."""
        self._unrecorded_state = State.STARTING
        self.services.events.publish(self.summary(), None)
        try:
            yield
        except BaseException:
            if self.vm:
                await self.stop_vm("it could not be recorded")
            raise
        finally:
            self._enter(None if self.vm else State.GONE)

    def attach(self, vm: RunningVm, spec: VmSpec) -> None:
        """Its first VM. Its timeout begins now."""
        self.vm, self.record = vm, self.record_running_on(vm, spec, self.record.policy.timeout_s)
        if not vm.slot.platform.takes_disks:  # nodes of the first release must be able to read its record
            self.record = self.record.changed(template_version=None)

    def record_running_on(self, vm: RunningVm, spec: VmSpec, timeout_s: float | None) -> Record:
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

    async def set_released(self, released: bool) -> None:
        """Without asking the cluster."""
        if self.record.released != released:
            await self.save(self.record.changed(released=released), durable=True)

    async def update(self, *, durable: bool = True, **fields: Any) -> None:
        await self.services.ownership.offer((record := self.record.changed(**fields)).for_other_nodes())
        await self.save(record, durable=durable)

    async def save(self, record: Record, *, durable: bool) -> None:
        event = self.services.outboxes.changed(self.record, record)
        await self.services.records.save(record, durable=durable, also=event)
        self.record = record

    async def pause_hibernated(self) -> None:
        """It has no VM, so only its record changes."""
        await self.update(paused=True, hibernated=False, end_at=time.time())
        self._publish(State.HIBERNATED)

    async def record_as(self, snapshot: Snapshot, **fields: Any) -> None:
        """From here the sandbox is that snapshot, and a VM that it still has is a leftover."""
        with suppress(AgentenvError):  # not every provider keeps them
            if (connections := await self.connections()).entries:
                fields["connections"] = connections
        await self.update(
            snapshot_id=snapshot.id,
            memory_snapshot_id=None,
            slot=None,
            uppers={},
            used=self._used(),
            size=snapshot.manifest.size,
            disk_mib=snapshot.manifest.disk_mib,
            paused_with_memory=snapshot.manifest.memory is not None,
            **fields,
        )

    async def note_unusable(self, error: AgentenvError | None) -> None:
        """The host could not use its snapshot or, with None, it could after all."""
        if (io_error := blame.after_attempt(self.record.io_error, error)) != self.record.io_error:
            try:
                await self.save(self.record.changed(io_error=io_error), durable=True)
            except AgentenvError as failure:
                log.error("cannot record what happened to sandbox %s: %s", self.record.id, failure)

    async def own_snapshot(self, lease: Lease) -> Snapshot:
        try:
            return await lease.get(self.record.snapshot_id)
        except NotFoundError:
            raise DamagedError("the sandbox's snapshot is missing from the database") from None

    async def on_disk_fault(self, fault: DiskFault) -> None:
        if fault.fatal:
            await self.end(Ending(Reason.IO_ERROR, fault.what, fault.what))
        elif self.record.io_error != fault.what:
            log.warning("sandbox %s has had an I/O error: %s", self.record.id, fault.what)
            self.record = self.record.changed(io_error=fault.what)  # whether or not the disk has room to say so
            await self.update(durable=False)

    async def kill(self, reason: Reason, detail: str) -> None:
        await self.services.launcher.ensure_ended(self.record.id)
        await self.services.ownership.claim(self.record)
        if self.record.volumes:
            await self.set_released(False)
            if not await self.services.mounts.sync(self.record, self.vm):
                detail += ", and its volumes have only what its guest had flushed"
        if self.vm and self.vm.process.has_ended:  # and the registry's watcher is waiting for the lock
            await self.end_after_exit()
        else:
            await self.end(Ending(reason, detail, await self.io_error() or await self._loss()))

    async def end_after_exit(self) -> Ending:
        """Its VM has stopped by itself."""
        return await self.end(*await self.services.launcher.explain_exit(self.running().slot, self.running().vmm))

    async def end(self, ending: Ending, console: Sequence[Line] = ()) -> Ending:
        record, loss = self.record.changed(used=self._used()), None
        if record.volumes and not record.released:  # a released one has ended on another node, which has newer disks
            try:
                loss = await self.services.mounts.give_back(record)
            except AgentenvError:
                if record.uppers and self.vm and await self.vm.is_ending():
                    self.retry_end = lambda: self.end(ending, console)
                raise
        ending = dataclasses.replace(ending, io_error=ending.io_error or record.io_error or loss)
        event, durable = self.services.outboxes.killed(record, ending), not self.vm or bool(record.volumes)
        await self.services.endings.replace(record, ending, console, durable=durable, also=event)
        await self._go(explain(ending), ending)
        return ending

    async def forget(self) -> None:
        """Another node has it."""
        await self.services.records.delete(self.record.id)
        await self._go("it has moved to another node", None)

    async def _go(self, reason: str, ending: Ending | None) -> None:
        self._enter(lifecycle.after(self.state, Event.KILL), ending)
        if self.vm:
            await self.stop_vm(reason)
        else:
            self.services.catalog.changed.set()

    async def _loss(self) -> str | None:
        """Of a sandbox without a VM, whether or not anybody has noticed."""
        try:
            if not self.vm:
                async with self.services.catalog.lease() as lease:
                    await self.services.launcher.check_layers((await self.own_snapshot(lease)).manifest)
        except HostError as error:
            return blame.after_attempt(None, error)
        return None

    async def io_error(self) -> str | None:
        fault = await self.services.launcher.disk_fault(self.vm.slot) if self.vm else None
        return fault.what if fault else self.record.io_error

    async def connections(self) -> ConnectionLog:
        earlier = self.record.connections or ConnectionLog()
        present = await self.services.launcher.connections(self.vm) if self.vm else ConnectionLog()
        return earlier.plus(present.entries, present.omitted)

    def _used(self) -> Used | None:
        """By all its VMs. Nobody knows that of one which ended while no agent ran."""
        if not self.vm:
            return self.record.used if self.record.slot is None else None
        self.vm.measure_cpu()
        return (self.record.used or Used()).plus(self.vm.cpu_s, self.vm.peak_memory_bytes())

    async def stop_vm(self, reason: str, *, keep_claim: bool = False) -> None:
        vm, self.vm = self.running(), None
        await self.services.launcher.stop(vm, self.not_found(reason), keep_claim=keep_claim)

    def not_found(self, reason: str) -> str:
        return f"sandbox {self.record.id} was not found: {reason}"

    def running(self) -> RunningVm:
        assert self.vm, f"a sandbox that is {self.state} has no VM"
        return self.vm

    @contextmanager
    def transition(self, event: Event) -> Iterator[None]:
        self._enter(lifecycle.after(self.state, event))
        try:
            yield
        finally:
            self._enter(None)

    def revoke_routes(self) -> None:
        """The proxy asks again for each new request, rather than send it by a route that it holds."""
        if awaited := self.next_transition:
            self.next_transition = None
            awaited.set_result(None)

    def _enter(self, state: State | None, ending: Ending | None = None) -> None:
        before, self._unrecorded_state = self.state, state
        self.revoke_routes()
        self._publish(before, ending)

    def _publish(self, before: State, ending: Ending | None = None) -> None:
        self.services.events.publish(self.summary(), before, ending)
        self.services.ownership.notice(self.record.id)
