"""One sandbox and its transitions. Whoever calls one of them holds the sandbox's lock."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from agentenv_host.capacity.balance import Claim
from agentenv_host.plugin.errors import BusyError, ConflictError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.sandboxes import Ending, Reason, Summary
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.supervisor import Line
from agentenv_host.sandboxes import lifecycle
from agentenv_host.sandboxes.capture import Captured, Capturer, Lineage
from agentenv_host.sandboxes.custody import Custody
from agentenv_host.sandboxes.endings import Endings, explain
from agentenv_host.sandboxes.envd_client import Identity
from agentenv_host.sandboxes.events import Events
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.sandboxes.lifecycle import Event, State
from agentenv_host.sandboxes.records import Record, RecordStore
from agentenv_host.sandboxes.reviews import Reviews
from agentenv_host.sandboxes.usage import Traffic, UsageHistory
from agentenv_host.snapshots.catalog import Catalog, Hold, Snapshot
from agentenv_host.snapshots.manifest import Size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machinery:
    launcher: Launcher
    capturer: Capturer
    catalog: Catalog
    records: RecordStore
    endings: Endings
    events: Events
    reviews: Reviews
    custody: Custody


class Sandbox:
    def __init__(self, machinery: Machinery, record: Record, state: State, instance: Instance | None = None) -> None:
        self._with = machinery
        self.record = record
        self.state = state
        self.instance = instance
        self.lock = asyncio.Lock()
        self.usage = UsageHistory()
        self.traffic = Traffic()

    def summary(self) -> Summary:
        return self.record.summary(self.state)

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """The block calls `launch`, and saves the record if that worked. A fork saves those of all its children."""
        self._with.events.publish(self.summary(), None)
        try:
            yield
        except BaseException:
            if self.instance:
                await self._stop_vm("it could not be recorded")
            raise
        finally:
            self._move(Event.DONE if self.instance else Event.FAILED)

    async def launch(self, snapshot: Snapshot, *, boot: bool) -> None:
        record = self.record
        self.instance, self.record = await self._launch(snapshot, record.size, record.policy.timeout_s, boot=boot)

    async def resume(self, timeout_s: int, size: Size, *, boot: bool) -> None:
        with self._passing(Event.RESUME):
            async with self._with.reviews.approval(self.record.changed(size=size).proposal("resume", timeout_s)):
                await self._with.custody.lock(self.record)
                await self._run(size, timeout_s, boot=boot)
        log.info("sandbox %s is resumed", self.record.id)

    async def hibernate(self, why: str) -> None:
        with self._passing(Event.HIBERNATE):
            await self._capture_for_good(memory=True, hibernated=True)
            await self._stop_vm(f"it was hibernated because {why}, and its next request wakes it")
        log.info("sandbox %s is hibernated: %s", self.record.id, why)

    async def wake(self, replacing: Claim | None = None) -> None:
        """Does nothing unless it is hibernated."""
        if self.state is not State.HIBERNATED:
            return
        try:
            with self._passing(Event.WAKE):
                await self._run(self.record.size, None, boot=False, replacing=replacing)
        except ConflictError as error:
            raise ConflictError(error.message, hint='pause it, then resume it with "memory": false') from error

    async def capture(self, hold: Hold, *, memory: bool) -> Captured:
        """A sandbox without a VM already is a snapshot, and gives that."""
        if not memory:
            await self.wake()
        if not self.instance:
            if self.record.paused_with_memory and not memory:
                raise ConflictError("a sandbox paused with its memory has not synced its disk", hint="resume it first")
            return Captured(await hold.get(self.record.snapshot_id), self._lineage(), 0)
        with self._passing(Event.CAPTURE):
            capturing = self._with.capturer.capture(
                self._running(), self._lineage(), self.record.defaults, hold, memory=memory
            )
            async with capturing as captured:
                disk, memory_id = captured.lineage.disk, captured.lineage.memory
                await self.update(snapshot_id=disk, memory_snapshot_id=memory_id, io_error=await self._io_error())
        return captured

    async def pause(self, *, memory: bool, require_healthy: bool = False) -> Captured:
        if self.state is State.HIBERNATED and memory:
            async with self._with.catalog.hold() as hold:
                captured = await self.capture(hold, memory=True)
            await self._stay_paused()
            return captured
        await self.wake()
        with self._passing(Event.PAUSE):
            if require_healthy and not await self._running().envd.is_healthy():
                raise BusyError("the guest's envd is not answering", hint="try again, or pause without that condition")
            captured = await self._capture_for_good(memory=memory, paused=True, end_at=time.time())
            await self._stop_vm("it is paused")
        return captured

    async def roll_back(self, snapshot: Snapshot, hold: Hold, *, boot: bool) -> None:
        """A paused sandbox stays paused. A running one whose new VM fails to start is left paused.

        Between its two VMs it is hibernated, so if the agent dies there its next request finishes the rollback.
        """
        manifest = snapshot.manifest
        self._with.launcher.check_can_start(manifest, manifest.size, boot=boot)
        if boot and manifest.memory:
            if self.state is State.PAUSED:
                raise ConflictError("the sandbox is paused", hint='roll it back, then resume it with "memory": false')
            whole_id = snapshot.id
            snapshot = await hold.add(lambda lookup: lookup(whole_id).changed(memory=None))
        if self.state is State.PAUSED:
            await self._with.custody.claim(self.record)
            await self._become(snapshot, io_error=None, released=False)
            self._with.custody.notice(self.record.id)
            return
        claim = self.instance.claim if self.instance else None
        if self.state is State.HIBERNATED:
            await self._become(snapshot, io_error=None)
        else:
            with self._passing(Event.REWIND):
                await self._become(snapshot, io_error=None, hibernated=True)
                await self._stop_vm("it was rolled back to a snapshot", keep_claim=True)
        try:
            await self.wake(replacing=claim)
        except BaseException:
            if claim:
                self._with.launcher.release_claim(claim)
            await self._stay_paused()
            raise

    async def kill(self, reason: Reason, detail: str) -> None:
        await self._with.custody.claim(self.record)
        if self.instance and self.instance.process.has_ended:  # and its burial is waiting for this turn to end
            await self.bury()
        else:
            await self.end(Ending(reason, detail, await self._io_error()))

    async def bury(self) -> None:
        """Its VM has stopped by itself."""
        instance = self._running()
        await self.end(*await self._with.launcher.inquest(instance.slot, instance.vm))

    async def end(self, ending: Ending, console: Sequence[Line] = ()) -> None:
        ending = dataclasses.replace(ending, io_error=ending.io_error or self.record.io_error)
        await self._with.endings.replace(self.record, ending, console, durable=not self.instance)
        self._move(Event.KILL, ending)
        if self.instance:
            await self._stop_vm(explain(ending))
        self._with.catalog.changed.set()

    async def release(self) -> None:
        """Let other nodes take it, if it is paused and stored."""
        if await self._with.custody.can_release(self.record):
            await self._mark(released=True)
            await self._with.custody.offer(self.record)

    async def take_back(self) -> None:
        """The cluster that it was released to is no more."""
        await self._mark(released=False)

    async def forget(self) -> None:
        """Another node has it."""
        await self._with.records.delete(self.record.id)
        self._move(Event.KILL)
        if self.instance:
            await self._stop_vm("it has moved to another node")
        self._with.catalog.changed.set()

    async def suffer(self, fault: DiskFault) -> None:
        if fault.fatal:
            await self.end(Ending(Reason.IO_ERROR, fault.what, fault.what))
        elif self.record.io_error != fault.what:
            log.warning("sandbox %s has had an I/O error: %s", self.record.id, fault.what)
            self.record = self.record.changed(io_error=fault.what)  # whether or not the disk has room to say so
            await self.update(durable=False)

    async def set_egress(self, egress: EgressPolicy) -> None:
        before = self.record.egress
        await self.update(egress=egress)
        if self.instance:
            try:
                await self._with.launcher.set_egress(self.instance.slot, egress)
            except BaseException:
                await self.update(egress=before)
                raise

    async def update(self, *, durable: bool = True, **fields: Any) -> None:
        record = self.record.changed(**fields)
        await self._with.custody.offer(record)
        await self._with.records.save(record, durable=durable)
        self.record = record

    async def _mark(self, *, released: bool) -> None:
        if self.record.released != released:
            await self._with.records.save(record := self.record.changed(released=released), durable=True)
            self.record = record

    async def _launch(
        self, snapshot: Snapshot, size: Size, timeout_s: float | None, *, boot: bool, replacing: Claim | None = None
    ) -> tuple[Instance, Record]:
        """Also gives the record to save. Without a timeout it keeps the deadline that it has."""
        record = self.record
        identity = Identity(record.id, record.access_token, record.defaults)
        instance = await self._with.launcher.start(
            identity, snapshot, size, boot=boot, egress=record.egress, returning=timeout_s is None, replacing=replacing
        )
        self.traffic.changed_at = time.monotonic()
        return instance, record.changed(
            paused=False,
            released=False,
            hibernated=False,
            slot=instance.slot.number,
            size=size,
            end_at=record.end_at if timeout_s is None else time.time() + timeout_s,
            memory_snapshot_id=snapshot.id if snapshot.manifest.memory and not boot else None,
        )

    async def _run(self, size: Size, timeout_s: float | None, *, boot: bool, replacing: Claim | None = None) -> None:
        """From the snapshot that it is."""
        async with self._with.catalog.hold() as hold:
            snapshot = await hold.get(self.record.snapshot_id)
            instance, record = await self._launch(snapshot, size, timeout_s, boot=boot, replacing=replacing)
        try:
            await self._with.custody.claim(self.record)
            # Durably, or a power cut could turn its clock back and no client would know.
            await self._with.records.save(record, durable=True)
        except BaseException:
            await self._with.launcher.stop(instance, "it could not be recorded")
            raise
        self.instance, self.record = instance, record

    async def _stay_paused(self) -> None:
        """It is hibernated."""
        await self.update(paused=True, hibernated=False, end_at=time.time())
        self._move(Event.PAUSE)

    async def _io_error(self) -> str | None:
        fault = await self._with.launcher.fault_of(self.instance.slot) if self.instance else None
        return fault.what if fault else self.record.io_error

    async def _capture_for_good(self, *, memory: bool, **fields: Any) -> Captured:
        """The VM stays frozen."""
        async with self._with.catalog.hold() as hold:
            capturing = self._with.capturer.capture(
                self._running(), self._lineage(), self.record.defaults, hold, memory=memory, last=True
            )
            async with capturing as captured:
                await self._become(captured.snapshot, io_error=await self._io_error(), **fields)
        return captured

    async def _become(self, snapshot: Snapshot, **fields: Any) -> None:
        """From here the sandbox is that snapshot, and a VM that it still has is a leftover."""
        manifest = snapshot.manifest
        await self.update(
            snapshot_id=snapshot.id,
            memory_snapshot_id=None,
            slot=None,
            size=manifest.size,
            disk_mib=manifest.disk_mib,
            paused_with_memory=manifest.memory is not None,
            **fields,
        )

    async def _stop_vm(self, reason: str, *, keep_claim: bool = False) -> None:
        instance, self.instance = self._running(), None
        await self._with.launcher.stop(instance, reason, keep_claim=keep_claim)

    def _running(self) -> Instance:
        assert self.instance, f"a sandbox that is {self.state} has no VM"
        return self.instance

    def _lineage(self) -> Lineage:
        return Lineage(self.record.snapshot_id, self.record.memory_snapshot_id)

    def _move(self, event: Event, ending: Ending | None = None) -> None:
        before, self.state = self.state, lifecycle.after(self.state, event)
        self._with.events.publish(self.summary(), before, ending)
        self._with.custody.notice(self.record.id)

    @contextmanager
    def _passing(self, event: Event) -> Iterator[None]:
        """Enter the passing state that `event` leads to, and leave it by how the block ends."""
        self._move(event)
        try:
            yield
        except BaseException:
            self._move(Event.FAILED)
            raise
        self._move(Event.DONE)
