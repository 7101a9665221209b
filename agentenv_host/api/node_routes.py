"""The routes under /nodes."""

import asyncio
from typing import Literal

from agentenv_host.agent import Agent
from agentenv_host.api.bodies import Body
from agentenv_host.api.operations import Call, Operations
from agentenv_host.api.replies import Reply
from agentenv_host.capacity import gauges
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.sandboxes.lifecycle import State

operations = Operations()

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
    template_id: str
    state: str
    cpu_count: int
    memory_mb: int
    private_bytes: int
    cpu_seconds: float
    """Of its present VM."""
    open_requests: int


class Storage(Reply):
    """A layer counts once, for the first of these that needs it."""

    templates_bytes: int
    cache_bytes: int
    snapshots_bytes: int
    sandboxes_bytes: int
    other_bytes: int
    """The rest of the home: running guests' writes, fetched chunks, uploads, and what setup made."""
    free_bytes: int


class Collect(Body):
    all: bool = False


class Collected(Reply):
    freed_bytes: int


def _agent_of(call: Call) -> Agent:
    if call.id not in (call.agent.node_id, "self"):
        raise NotFoundError(f"node {call.id[:64]!r} not found")
    return call.agent


async def _this_node(agent: Agent) -> Node:
    shared, balance = await agent.admission.shared_bytes(), agent.admission.balance()
    states = agent.registry.count_by_state()
    slots, vmms, loaded = agent.pool.counts
    return Node(
        id=agent.node_id,
        status="draining" if agent.admission.drained else "ready",
        sandbox_count=len(agent.registry.with_vms()),
        sandbox_hibernated_count=states[State.HIBERNATED],
        sandbox_paused_count=states[State.PAUSED],
        sandbox_waiting_count=agent.admission.waiting_count,
        memory=NodeMemory(
            budget_bytes=balance.budget,
            free_bytes=balance.free,
            promised_bytes=balance.promised,
            used_bytes=balance.private + shared,
            shared_bytes=shared,
            reclaimed_bytes=balance.reclaimed,
            pressure=balance.pressure.name.lower(),
        ),
        pool=NodePool(slots=slots, vmms=vmms, loaded=loaded, busy=agent.pool.is_busy),
        disk=NodeDisk(
            total_bytes=balance.host.disk_total, free_bytes=balance.host.disk_free, promised_bytes=balance.promised_disk
        ),
    )


@operations.add("GET", "/nodes", status=200)
async def search(call: Call) -> list[Node]:
    """List the hosts, with what each has promised and what it really holds."""
    return [await _this_node(call.agent)]


@operations.add("GET", "/nodes/{id}", status=200)
async def get(call: Call) -> Node:
    """Describe a host. Its id is the clientID of its sandboxes, or `self`."""
    return await _this_node(_agent_of(call))


@operations.add("POST", "/nodes/{id}", status=200)
async def set_status(call: Call, body: SetStatus) -> Node:
    """With `draining`, stop admitting and pause every sandbox. With `ready`, admit again."""
    agent = _agent_of(call)
    if body.status == "draining":
        await agent.drain.begin()
        await agent.pool.empty()
    else:
        agent.drain.undo()
    return await _this_node(agent)


@operations.add("DELETE", "/nodes/{id}/pool", status=204)
async def empty_pool(call: Call) -> None:
    """Give up the spare slots until the next start, and wait until those of ended VMs have been cleared."""
    await _agent_of(call).pool.empty()


@operations.add("GET", "/nodes/{id}/sandboxes", status=200)
async def occupants(call: Call) -> list[Occupant]:
    """List what each VM takes, as the host sees it. No guest is woken."""
    running = _agent_of(call).registry.with_vms()
    times = await asyncio.to_thread(lambda: [gauges.cpu_seconds(instance.process.pid) for _, instance in running])
    return [
        Occupant(
            sandbox_id=sandbox.record.id,
            template_id=sandbox.record.template,
            state=sandbox.state,
            cpu_count=instance.size.cpu_count,
            memory_mb=instance.size.memory_mib,
            private_bytes=instance.claim.private,
            cpu_seconds=cpu_seconds,
            open_requests=sandbox.traffic.open_count,
        )
        for (sandbox, instance), cpu_seconds in zip(running, times, strict=True)
    ]


@operations.add("GET", "/nodes/{id}/storage", status=200)
async def storage(call: Call) -> Storage:
    """Say what the host's disk is used for."""
    agent = _agent_of(call)
    home, owned = agent.config.agent.home, await agent.catalog.bytes_by_owner()
    used, host = await asyncio.to_thread(lambda: (gauges.folder_bytes(home), gauges.read_host(home)))
    sizes = {f"{owner}_bytes": size for owner, size in owned.items()}
    return Storage(**sizes, other_bytes=max(used - sum(owned.values()), 0), free_bytes=host.disk_free)


@operations.add("POST", "/nodes/{id}/gc", status=200)
async def collect(call: Call, body: Collect) -> Collected:
    """Delete cached build steps and idle uploads. With `all`, everything that can be pulled or made again."""
    agent = _agent_of(call)
    before = await asyncio.to_thread(gauges.folder_bytes, agent.config.agent.home)
    await agent.pool.empty()
    agent.uploads.sweep(kept_s=0)
    await agent.cache.prune()
    await agent.upkeep.collect(emptying_cache=body.all)
    after = await asyncio.to_thread(gauges.folder_bytes, agent.config.agent.home)
    return Collected(freed_bytes=max(before - after, 0))
