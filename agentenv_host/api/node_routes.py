"""The routes under /nodes."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from agentenv_host.agent.node import Node as ThisNode
from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.operations import Body, Call, Reply, operation
from agentenv_host.plugin.pages import Page
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.orchestrator import Orchestrator
from agentenv_host.sandboxes.records import Query
from agentenv_host.snapshots.sizes import Holder
from agentenv_host.vm import host_usage

Status = Literal["ready", "draining"]


class NodeMemory(Reply):
    budget_bytes: int
    free_bytes: int
    promised_bytes: int
    """The sizes of the running VMs."""
    used_bytes: int
    """What those really hold, with the shared part counted once."""
    shared_bytes: int
    reclaimed_bytes: int
    """How far they are below their peaks."""
    pressure: str


class NodePool(Reply):
    slots: int
    """Ready for a sandbox."""
    vmms: int
    """Those among them whose VMM is waiting."""
    loaded: int
    """Those among these whose VMM has loaded a snapshot."""
    busy: bool
    """Whether slots are being made ready or cleared."""


class NodeDisk(Reply):
    total_bytes: int
    free_bytes: int
    promised_bytes: int


class Node(Reply):
    id: str
    status: Status
    sandbox_count: int
    """Those with a VM."""
    sandbox_hibernated_count: int
    sandbox_paused_count: int
    sandbox_waiting_count: int
    memory: NodeMemory
    pool: NodePool
    disk: NodeDisk


class SetStatus(Body):
    status: Status


class Occupant(Reply):
    sandbox_id: str
    team_id: str
    template_id: str
    state: str
    cpu_count: int
    memory_mb: int
    private_bytes: int
    cpu_seconds: float
    """Of its present VM."""
    open_requests: int
    written_bytes: int | None
    """What its writes since its last capture take of the host's disk."""


class Storage(Reply):
    """A layer counts once, for the first of these that needs it."""

    templates_bytes: int
    cache_bytes: int
    snapshots_bytes: int
    volumes_bytes: int
    sandboxes_bytes: int
    """Their captures, and their writes since."""
    other_bytes: int
    """The rest of the home: fetched chunks, uploads, layers that await collection, and what setup made."""
    free_bytes: int
    freeable_cache_bytes: int
    freeable_snapshots_bytes: int
    """What deleting all of that kind, and nothing else, would free."""


class SandboxStorage(Reply):
    sandbox_id: str
    disk_bytes: int
    memory_bytes: int
    freeable_bytes: int


class Collect(Body):
    all: bool = False


class Collected(Reply):
    freed_bytes: int


async def _described(node: ThisNode) -> Node:
    shared, capacity = await node.admission.shared_bytes(), node.admission.capacity()
    states = node.registry.count_by_state()
    slots, vmms, loaded = node.pool.counts
    return Node(
        id=node.id,
        status="draining" if node.admission.drained else "ready",
        sandbox_count=len(node.registry.with_vms()),
        sandbox_hibernated_count=states[State.HIBERNATED],
        sandbox_paused_count=states[State.PAUSED],
        sandbox_waiting_count=node.admission.waiting_count,
        memory=NodeMemory(
            budget_bytes=capacity.budget,
            free_bytes=capacity.free,
            promised_bytes=capacity.promised,
            used_bytes=capacity.private + shared,
            shared_bytes=shared,
            reclaimed_bytes=capacity.reclaimed,
            pressure=capacity.pressure.name.lower(),
        ),
        pool=NodePool(slots=slots, vmms=vmms, loaded=loaded, busy=node.pool.is_busy),
        disk=NodeDisk(
            total_bytes=capacity.host.disk_total,
            free_bytes=capacity.host.disk_free,
            promised_bytes=capacity.promised_disk,
        ),
    )


@dataclass(frozen=True)
class NodeRoutes:
    node: ThisNode
    orchestrator: Orchestrator

    @operation("GET", "/nodes", status=200, access=Access.ADMIN)
    async def search(self, call: Call) -> list[Node]:
        """List the hosts, with what each has promised and what it really holds."""
        return [await _described(self.node)]

    @operation("GET", "/nodes/{id}", status=200, access=Access.ADMIN)
    async def get(self, call: Call) -> Node:
        """Describe a host. Its id is the clientID of its sandboxes, or `self`."""
        return await _described(self._named(call))

    @operation("POST", "/nodes/{id}", status=200, access=Access.ADMIN)
    async def set_status(self, call: Call, body: SetStatus) -> Node:
        """With `draining`, stop admitting and pause every sandbox. With `ready`, admit again."""
        node = self._named(call)
        if body.status == "draining":
            await node.drain()
        else:
            node.undrain()
        return await _described(node)

    @operation("DELETE", "/nodes/{id}/pool", status=204, access=Access.ADMIN)
    async def empty_pool(self, call: Call) -> None:
        """Give up the spare slots until the next start, and wait until those of ended VMs have been cleared."""
        await self._named(call).pool.empty()

    @operation("GET", "/nodes/{id}/sandboxes", status=200, access=Access.ADMIN)
    async def sandboxes(self, call: Call) -> list[Occupant]:
        """List what each VM takes, as the host sees it. No guest is woken."""
        written, running = await self._named(call).written_bytes(), self.node.registry.with_vms()
        times = await asyncio.to_thread(lambda: [host_usage.cpu_seconds(vm.process.pid) for _, vm in running])
        return [
            Occupant(
                sandbox_id=sandbox.record.id,
                team_id=sandbox.record.team,
                template_id=sandbox.record.template,
                state=sandbox.state,
                cpu_count=vm.size.cpu_count,
                memory_mb=vm.size.memory_mib,
                private_bytes=vm.claim.private,
                cpu_seconds=cpu_seconds,
                open_requests=sandbox.traffic.open_count,
                written_bytes=written.get(sandbox.record.id),
            )
            for (sandbox, vm), cpu_seconds in zip(running, times, strict=True)
        ]

    @operation("GET", "/nodes/{id}/storage", status=200, access=Access.ADMIN)
    async def storage(self, call: Call) -> Storage:
        """Say what the host's disk is used for."""
        sizes = await self._named(call).disk_usage()
        sizes |= {f"freeable_{owner}": size for owner, size in (await self.node.sizes.freeable()).items()}
        return Storage(**{f"{owner}_bytes": size for owner, size in sizes.items()})

    @operation("GET", "/nodes/{id}/storage/sandboxes", status=200, access=Access.ADMIN)
    async def sandboxes_storage(self, call: Call, query: Page) -> list[SandboxStorage]:
        """List what each sandbox, running or not, holds of the disk. The header X-Next-Token leads to the next page."""
        written = await self._named(call).written_bytes()
        found = await self.orchestrator.search(Query(query.limit + 1, after=query.next_token))
        page = query.cut(found, call.headers, lambda record: (record.started_at, record.id))
        holdings = await self.node.sizes.of([Holder(r.id, r.snapshot_id, r.memory_snapshot_id) for r in page])
        return [
            SandboxStorage(
                sandbox_id=record.id,
                disk_bytes=(holding.disk_bytes or 0) + written.get(record.id, 0),
                memory_bytes=holding.memory_bytes or 0,
                freeable_bytes=(holding.freeable_bytes or 0) + written.get(record.id, 0),
            )
            for record, holding in zip(page, holdings, strict=True)
        ]

    @operation("POST", "/nodes/{id}/gc", status=200, access=Access.ADMIN)
    async def collect(self, call: Call, body: Collect) -> Collected:
        """Delete cached build steps and idle uploads. With `all`, everything that can be pulled or made again."""
        return Collected(freed_bytes=await self._named(call).collect_garbage(emptying_cache=body.all))

    def _named(self, call: Call) -> ThisNode:
        if call.id not in (self.node.id, "self"):
            raise NotFoundError(f"node {call.id[:64]!r} not found")
        return self.node
