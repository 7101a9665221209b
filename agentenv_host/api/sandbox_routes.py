"""The routes under /sandboxes. SDK 2.45 uses the plain paths and later ones /v2, so some have both."""

from agentenv_host.api import bodies, queries, replies
from agentenv_host.api.cold_bodies import CreateCold
from agentenv_host.api.network_bodies import UpdateNetwork
from agentenv_host.api.operations import Call, Operations
from agentenv_host.plugin.errors import AgentenvError

operations = Operations()


@operations.add("POST", "/sandboxes", "/v2/sandboxes", status=201)
async def create(call: Call, body: bodies.Create) -> replies.Connection:
    """Start a sandbox from a template or a snapshot."""
    return replies.Connection.of(await call.agent.orchestrator.create(body.creation()), call.agent)


@operations.add("POST", "/sandboxes-cold", status=201)
async def create_cold(call: Call, body: CreateCold) -> replies.Connection:
    """Boot a sandbox from an image, with a disk of any size and extra drives."""
    return replies.Connection.of(await call.agent.orchestrator.create(body.creation()), call.agent)


@operations.add("GET", "/v2/sandboxes", status=200)
async def search(call: Call, query: queries.SandboxPage) -> list[replies.Listed]:
    """List sandboxes. The header X-Next-Token leads to the next page."""
    found = await call.agent.orchestrator.search(query.query())
    return [replies.Listed.of(r, call.agent) for r in query.cut(found, call.headers, lambda r: (r.started_at, r.id))]


@operations.add("GET", "/sandboxes/{id}", status=200)
async def get(call: Call, query: queries.Patience) -> replies.Detail:
    """Describe a sandbox."""
    record, stored = await call.agent.orchestrator.is_stored(call.id, query.seconds(has_store=bool(call.agent.depot)))
    detail = replies.Detail.of(record, call.agent)
    detail.stored = stored
    return detail


@operations.add("GET", "/sandboxes/{id}/metrics", status=200)
async def metrics(call: Call, query: queries.Period) -> list[replies.Metric]:
    """Take a sample of the guest's use of processor, memory and disk, and list those taken so far."""
    history = await call.agent.orchestrator.usage(call.id)
    return [replies.Metric.of(*sample) for sample in history.between(query.start, query.end)]


@operations.add("DELETE", "/sandboxes/{id}", status=204)
async def kill(call: Call) -> None:
    """End a sandbox, running or paused."""
    await call.agent.orchestrator.kill(call.id)


@operations.add("POST", "/sandboxes/{id}/timeout", status=204)
async def set_timeout(call: Call, body: bodies.SetTimeout) -> None:
    """Set how much longer a sandbox may run."""
    await call.agent.orchestrator.set_timeout(call.id, body.timeout)


@operations.add("PUT", "/sandboxes/{id}/network", status=204)
async def set_network(call: Call, body: UpdateNetwork) -> None:
    """Replace the policy that says where a sandbox may connect."""
    await call.agent.orchestrator.set_egress(call.id, body.egress(body.allow_internet_access))


@operations.add("POST", "/sandboxes/{id}/connect", "/v2/sandboxes/{id}/connect", status=(200, 201))
async def connect(call: Call, body: bodies.Connect) -> replies.Connection:
    """Resume a paused sandbox (201), or extend the life of a running one."""
    record, resumed = await call.agent.orchestrator.connect(call.id, body.timeout, body.start())
    if resumed:
        call.status = 201
    return replies.Connection.of(record, call.agent)


@operations.add("POST", "/sandboxes/{id}/resume", status=201)
async def resume(call: Call, body: bodies.Connect) -> replies.Connection:
    """Resume a paused sandbox."""
    return replies.Connection.of(await call.agent.orchestrator.resume(call.id, body.timeout, body.start()), call.agent)


@operations.add("POST", "/sandboxes/{id}/pause", status=204)
async def pause(call: Call, body: bodies.Pause) -> None:
    """Save a sandbox durably and stop its VM."""
    orchestrator = call.agent.orchestrator
    captured = await orchestrator.pause(call.id, memory=body.memory, require_healthy=body.require_healthy_guest)
    call.durations_s["freeze"] = captured.freeze_s


@operations.add("PUT", "/sandboxes/{id}/paused-retention", status=204)
async def set_paused_retention(call: Call, body: bodies.SetRetention) -> None:
    """Set how long a sandbox may stay paused before it is deleted."""
    await call.agent.orchestrator.set_paused_retention(call.id, body.paused_retention_seconds)


@operations.add("POST", "/sandboxes/{id}/fork", status=201)
async def fork(call: Call, body: bodies.Fork) -> list[replies.ForkOutcome]:
    """Start copies of a sandbox. Each succeeds or fails alone."""
    children, captured = await call.agent.orchestrator.fork(call.id, body.count, body.timeout)
    if captured:
        call.durations_s["freeze"] = captured.freeze_s
    return [
        replies.ForkOutcome(error=replies.Error.of(child))
        if isinstance(child, AgentenvError)
        else replies.ForkOutcome(sandbox=replies.Connection.of(child, call.agent))
        for child in children
    ]


@operations.add("POST", "/sandboxes/{id}/rollback", status=204)
async def roll_back(call: Call, body: bodies.Rollback) -> None:
    """Put a sandbox back to a snapshot, under the same id and tokens."""
    await call.agent.orchestrator.roll_back(call.id, body.snapshot_id, boot=not body.memory)
