"""Forks: one capture and many restores. Each child succeeds or fails alone, and a crash leaves all or none.

In a cluster, the children that do not fit on the parent's node start on others. Those that fit nowhere queue here.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

from agentenv_host.plugin.cluster import RemoteChild, Spread
from agentenv_host.plugin.errors import AgentenvError, CapacityError, MovedError, NotFoundError, WorkloadError
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.sandboxes import blame, capture, starting
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.requests import child_of
from agentenv_host.sandboxes.sandbox import Sandbox, SandboxServices
from agentenv_host.state import logs, metrics
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.capacity import Claim
from agentenv_host.vm.capture import Captured
from agentenv_host.vm.pool import Reservation

Outcome = Record | RemoteChild | AgentenvError


class Forker:
    def __init__(self, services: SandboxServices, registry: Registry, admission: Admission) -> None:
        self._services = services
        self._registry = registry
        self._admission = admission

    def room_for(self, parent: Record, most: int) -> int:
        return self._admission.room_for(Claim(parent.size.memory_mib << 20, parent.disk_mib << 20), most)

    async def fork(self, sandbox_id: str, count: int, timeout_s: int) -> tuple[list[Outcome], Captured | None]:
        return await self._registry.run_operation("fork", self._fork(sandbox_id, count, timeout_s))

    async def _fork(self, sandbox_id: str, count: int, timeout_s: int) -> tuple[list[Outcome], Captured | None]:
        record, ownership = (await self._registry.get(sandbox_id)).record, self._services.ownership
        may_spread, spread, elsewhere = ownership.has_peers, Spread(), list[RemoteChild | AgentenvError]()
        async with self._services.catalog.lease() as lease, AsyncExitStack() as stack:
            async with _Children(self._services, self._registry, timeout_s, lease) as children:
                approved = await children.review(record, self.room_for(record, count) if may_spread else count)
                if len(children.vetoes) == count:
                    return [*children.vetoes], None
                async with self._registry.locked(sandbox_id) as parent:
                    snapshot = (captured := await capture.capture(parent, lease, memory=True)).snapshot
                    children.clones = count if parent.vm else None  # every fork of a stopped parent has this snapshot
                    mounted = await children.mount(approved, record := parent.record, snapshot)
                await children.start(mounted, snapshot, patient=not may_spread)
                if left := count - children.count:
                    spreading = await ownership.spreading(record.changed(snapshot_id=snapshot.id), timeout_s)
                    elsewhere += await (spread := await stack.enter_async_context(spreading)).start(left)
                    await children.add(record, snapshot, left - len(elsewhere), patient=True)
                await children.save([each.sandbox_id for each in elsewhere if isinstance(each, RemoteChild)])
            outcomes: list[Outcome] = [*children.outcomes, *await spread.commit()]
            if not elsewhere:
                await self._note_unusable(sandbox_id, snapshot, outcomes)
            return [*outcomes, *children.vetoes], captured

    async def fork_for_peer(
        self,
        parent: Record,
        count: int,
        timeout_s: int,
        confirm: Callable[[Sequence[Record | AgentenvError]], Awaitable[None]],
    ) -> None:
        """From the snapshot of another node's sandbox. They run while `confirm` waits, and are undone if it raises."""
        async with (
            self._services.catalog.lease() as lease,
            _Children(self._services, self._registry, timeout_s, lease) as children,
        ):
            await children.add(parent, await lease.get(parent.snapshot_id), count, patient=False)
            await confirm([*children.outcomes, *children.vetoes])
            await children.save()

    async def _note_unusable(self, parent_id: str, snapshot: Snapshot, outcomes: Sequence[Outcome]) -> None:
        """A parent without a VM is nothing but the snapshot that the host has failed to start any child from."""
        errors = [each for each in outcomes if isinstance(each, blame.HOST_ERRORS)]
        if 0 < len(errors) == len(outcomes) and not any(isinstance(error, WorkloadError) for error in errors):
            with suppress(NotFoundError, MovedError):
                async with self._registry.locked(parent_id) as parent:
                    if not parent.vm and parent.record.snapshot_id == snapshot.id:
                        await parent.note_unusable(errors[0])


@dataclass(frozen=True, eq=False)
class _Child:
    reserved: Reservation
    held: AsyncExitStack
    """Its id, its share of its team's quota, its volumes and its lock."""


class _Children(AsyncExitStack):
    """A fork's children on this node. Those that have not been saved when the block ends are undone."""

    def __init__(self, services: SandboxServices, registry: Registry, timeout_s: int, lease: Lease) -> None:
        super().__init__()
        self._services = services
        self._registry = registry
        self._timeout_s = timeout_s
        self._lease = lease
        self._broken: WorkloadError | None = None
        self._started: list[Sandbox] = []
        self.clones: int | None = None
        """How many VMs will ever start from their snapshot, if that is known."""
        self.vetoes: list[AgentenvError] = []
        self.outcomes: list[Record | AgentenvError] = []

    @property
    def count(self) -> int:
        return len(self.outcomes) + len(self.vetoes)

    async def add(self, parent: Record, snapshot: Snapshot, count: int, *, patient: bool) -> None:
        await self.start(
            await self.mount(await self.review(parent, count), parent, snapshot), snapshot, patient=patient
        )

    async def review(self, parent: Record, count: int) -> list[_Child]:
        """Returns those that the plugins and the quotas allow."""

        async def review(child: _Child) -> _Child | None:
            child_id, services = child.reserved.id, self._services
            try:
                proposal = parent.changed(id=child_id).proposal("fork", self._timeout_s)
                await child.held.enter_async_context(services.reviews.approval(proposal))
                counted = services.quotas.starting(child_id, parent.team, parent.size, is_new=True)
                await child.held.enter_async_context(counted)
            except AgentenvError as error:
                self.vetoes.append(error)
                return None
            return child

        stacks = [await self.enter_async_context(AsyncExitStack()) for _ in range(count)]
        new = [_Child(held.enter_context(self._services.launcher.reserve_id()), held) for held in stacks]
        return list(filter(None, await asyncio.gather(*map(review, new))))

    async def mount(self, approved: Sequence[_Child], parent: Record, snapshot: Snapshot) -> dict[_Child, Record]:
        records = {}
        for child in approved:
            record = child_of(parent, child.reserved.id, self._timeout_s)
            mounting = self._services.mounts.for_fork(record, snapshot.manifest, self._lease)
            records[child] = await child.held.enter_async_context(mounting)
        return records

    async def start(self, mounted: dict[_Child, Record], snapshot: Snapshot, *, patient: bool) -> None:
        """Unless `patient`, one that finds no room does not wait for any, and has no outcome."""
        if not mounted:
            return
        sandboxes = {child: Sandbox(self._services, record) for child, record in mounted.items()}
        for child, sandbox in sandboxes.items():
            await child.held.enter_async_context(starting.published(self._registry, child.reserved, sandbox))
        await self._services.ownership.admit(list(mounted.values()))
        starts = {child: asyncio.create_task(self._start(each, snapshot, patient)) for child, each in sandboxes.items()}
        await asyncio.wait(starts.values())
        for child, start in starts.items():
            if outcome := start.result():
                self.outcomes.append(outcome)
            if isinstance(outcome, Record):
                self._started.append(sandboxes[child])
            else:
                await child.held.aclose()

    async def save(self, elsewhere: Sequence[str] = ()) -> None:
        """Their timeouts begin now, however long the first have waited for the last."""
        for child in self._started:
            child.record = child.record.changed(end_at=time.time() + self._timeout_s)
        await starting.save_new(self._services, [child.record for child in self._started], elsewhere)

    async def _start(self, child: Sandbox, snapshot: Snapshot, patient: bool) -> Record | AgentenvError | None:
        """Once one child has shown that the guest is broken, the others do not each wait to find that out."""
        starter = None if snapshot.manifest.memory else self._services.starter_for(child.record.starting("restart"))
        spec = replace(child.record.vm_spec(snapshot, boot=False, starter=starter), clones=self.clones)
        vms = self._services.launcher
        try:
            with logs.about(child.record.id), starting.logging_the_outcome(child.record):
                async with vms.admit(spec, patient=patient) as claim:
                    if self._broken:
                        raise WorkloadError(self._broken.message, hint=self._broken.hint)
                    child.attach(await vms.start(spec, claim), spec)
        except AgentenvError as raised:
            if isinstance(error := raised, CapacityError) and not patient:
                return None
            if isinstance(raised, WorkloadError):
                self._broken = self._broken or raised
                error = await starting.blamed(self._services.catalog, raised, spec, snapshot.id, child.record)
            metrics.count_failure("fork", error)
            return error
        return child.record
