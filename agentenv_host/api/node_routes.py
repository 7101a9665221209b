"""The routes under /nodes."""

from typing import Literal

from agentenv_host.agent import Agent
from agentenv_host.api.operations import Call, Operations
from agentenv_host.api.replies import Reply
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.sandboxes.lifecycle import State

operations = Operations()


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


class NodeDisk(Reply):
    total_bytes: int
    free_bytes: int
    promised_bytes: int


class Node(Reply):
    id: str
    status: Literal["ready"]
    sandbox_count: int
    """Those with a VM."""
    sandbox_hibernated_count: int
    sandbox_paused_count: int
    sandbox_waiting_count: int
    memory: NodeMemory
    disk: NodeDisk


async def _this_node(agent: Agent) -> Node:
    shared, balance = await agent.admission.shared_bytes(), agent.admission.balance()
    states = agent.orchestrator.count_by_state()
    return Node(
        id=agent.tag,
        status="ready",
        sandbox_count=states.total() - states[State.HIBERNATED] - states[State.PAUSED],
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
    """Describe a host. Its id is the clientID of its sandboxes."""
    if call.id != call.agent.tag:
        raise NotFoundError(f"node {call.id[:64]!r} not found")
    return await _this_node(call.agent)
