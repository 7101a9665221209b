"""One sandbox and its transitions. Whoever calls one of them holds the sandbox's lock."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from agentenv_host.capacity.balance import Claim
from agentenv_host.plugin.errors import BusyError, ConflictError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.sandboxes import lifecycle
from agentenv_host.sandboxes.capture import Captured, Capturer, Lineage
from agentenv_host.sandboxes.envd_client import Identity
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.sandboxes.lifecycle import Event, State
from agentenv_host.sandboxes.records import Record, RecordStore
from agentenv_host.sandboxes.usage import UsageHistory
from agentenv_host.snapshots.catalog import Catalog, Hold, Snapshot
from agentenv_host.snapshots.manifest import Size

log = logging.getLogger(__name__)

KILLED = "the sandbox was killed or reached its end of life"  # the SDKs look for these words


@dataclass(frozen=True)
class Machinery:
    launcher: Launcher
    capturer: Capturer
    catalog: Catalog
    records: RecordStore


class Traffic:
    """Clients' requests to the guest."""

    def __init__(self) -> None:
        self.open_count = 0
        self.changed_at = time.monotonic()

    @contextmanager
    def request(self) -> Iterator[None]:
        self.open_count, self.changed_at = self.open_count + 1, time.monotonic()
        try:
            yield
        finally:
            self.open_count, self.changed_at = self.open_count - 1, time.monotonic()


class Sandbox:
    def __init__(self, machinery: Machinery, record: Record, state: State, instance: Instance | None = None) -> None:
        self._with = machinery
        self.record = record
        self.state = state
        self.instance = instance
        self.lock = asyncio.Lock()
        self.usage = UsageHistory()
        self.traffic = Traffic()

    async def start(self, snapshot: Snapshot, *, boot: bool) -> None:
        with self._passing(None):
            await self._run(snapshot, self.record.size, self.record.policy.timeout_s, boot=boot)

    async def resume(self, timeout_s: float | None, size: Size, *, boot: bool, replacing: Claim | None = None) -> None:
        """Without a timeout it keeps the deadline that it has."""
        with self._passing(Event.RESUME):
            async with self._with.catalog.hold() as hold:
                await self._run(
                    await hold.get(self.record.snapshot_id), size, timeout_s, boot=boot, replacing=replacing
                )

    async def hibernate(self, why: str) -> None:
        with self._passing(Event.HIBERNATE):
            await self._capture_for_good(memory=True, hibernated=True)
            await self._stop_vm(f"it was hibernated because {why}, and its next request wakes it")
        log.info("sandbox %s is hibernated: %s", self.record.id, why)

    async def wake(self) -> None:
        """Does nothing unless it is hibernated."""
        if self.state is not State.HIBERNATED:
            return
        try:
            with self._passing(Event.WAKE):
                async with self._with.catalog.hold() as hold:
                    await self._run(await hold.get(self.record.snapshot_id), self.record.size, None, boot=False)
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
                await self.update(snapshot_id=captured.lineage.disk, memory_snapshot_id=captured.lineage.memory)
        return captured

    async def pause(self, *, memory: bool, require_healthy: bool = False) -> Captured:
        if self.state is State.HIBERNATED and memory:
            async with self._with.catalog.hold() as hold:
                captured = await self.capture(hold, memory=True)
            await self.update(paused=True, hibernated=False, end_at=time.time())
            self.state = lifecycle.after(self.state, Event.PAUSE)
            return captured
        await self.wake()
        with self._passing(Event.PAUSE):
            if require_healthy and not await self._running().envd.is_healthy():
                raise BusyError("the guest's envd is not answering", hint="try again, or pause without that condition")
            captured = await self._capture_for_good(memory=memory, paused=True, end_at=time.time())
            await self._stop_vm("it is paused")
        return captured

    async def roll_back(self, snapshot: Snapshot, *, boot: bool) -> None:
        """A paused sandbox stays paused. A running one whose new VM fails to start is left paused."""
        manifest = snapshot.manifest
        self._with.launcher.check_can_start(manifest, manifest.size, boot=boot)
        if self.state is State.PAUSED:
            if boot and manifest.memory:
                raise ConflictError("the sandbox is paused", hint='roll it back, then resume it with "memory": false')
            await self._become(snapshot)
            return
        claim = self.instance.claim if self.instance else None
        if self.state is State.HIBERNATED:
            await self._become(snapshot, hibernated=False)
            self.state = lifecycle.after(self.state, Event.PAUSE)
        else:
            with self._passing(Event.REWIND):
                await self._become(snapshot)
                await self._stop_vm("it was rolled back to a snapshot", keep_claim=True)
        try:
            await self.resume(None, manifest.size, boot=boot, replacing=claim)
        except BaseException:
            if claim:
                self._with.launcher.release_claim(claim)
            await self.update(paused=True, end_at=time.time())
            raise

    async def kill(self, reason: str = KILLED) -> None:
        await self._with.records.delete(self.record.id, durable=not self.instance)
        self.state = lifecycle.after(self.state, Event.KILL)
        if self.instance:
            await self._stop_vm(reason)
        self._with.catalog.changed.set()
        log.info("sandbox %s is gone: %s", self.record.id, reason)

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
        await self._with.records.save(record, durable=durable)
        self.record = record

    async def _run(
        self, snapshot: Snapshot, size: Size, timeout_s: float | None, *, boot: bool, replacing: Claim | None = None
    ) -> None:
        record, launcher = self.record, self._with.launcher
        identity = Identity(record.id, record.access_token, record.defaults)
        instance = await launcher.start(
            identity, snapshot, size, boot=boot, egress=record.egress, returning=timeout_s is None, replacing=replacing
        )
        try:
            await self.update(
                durable=record.hibernated,  # or a power cut could turn its clock back, and no client would know
                paused=False,
                hibernated=False,
                slot=instance.slot.number,
                size=size,
                end_at=record.end_at if timeout_s is None else time.time() + timeout_s,
                memory_snapshot_id=snapshot.id if snapshot.manifest.memory and not boot else None,
            )
        except BaseException:
            await launcher.stop(instance, "it could not be recorded")
            raise
        self.instance, self.traffic.changed_at = instance, time.monotonic()

    async def _capture_for_good(self, *, memory: bool, **fields: Any) -> Captured:
        """The VM stays frozen."""
        async with self._with.catalog.hold() as hold:
            capturing = self._with.capturer.capture(
                self._running(), self._lineage(), self.record.defaults, hold, memory=memory, last=True
            )
            async with capturing as captured:
                await self._become(captured.snapshot, **fields)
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

    @contextmanager
    def _passing(self, event: Event | None) -> Iterator[None]:
        """Enter the passing state that `event` leads to, and leave it by how the block ends."""
        if event:
            self.state = lifecycle.after(self.state, event)
        try:
            yield
        except BaseException:
            self.state = lifecycle.after(self.state, Event.FAILED)
            raise
        self.state = lifecycle.after(self.state, Event.DONE)
