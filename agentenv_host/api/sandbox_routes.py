"""The routes under /sandboxes. SDK 2.45 uses the plain paths and later ones /v2, so some have both."""

from dataclasses import dataclass

from agentenv_host.agent.node import Node
from agentenv_host.api import bodies, queries, replies
from agentenv_host.api.network_bodies import Connections, UpdateNetwork
from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.sandboxes.create import Creator
from agentenv_host.sandboxes.fork import Forker
from agentenv_host.sandboxes.orchestrator import Orchestrator


@dataclass(frozen=True)
class SandboxRoutes:
    node: Node
    creator: Creator
    forker: Forker
    orchestrator: Orchestrator
    has_store: bool

    @operation("POST", "/sandboxes", "/v2/sandboxes", status=201, idempotent=True, access=Access.TEAM)
    async def create(self, call: Call, body: bodies.Create) -> replies.Connection:
        """Start a sandbox from a template or a snapshot."""
        return replies.Connection.of(await self.creator.create(body.request()), self.node)

    @operation("POST", "/sandboxes-cold", status=201, idempotent=True, access=Access.TEAM)
    async def create_cold(self, call: Call, body: bodies.CreateCold) -> replies.Connection:
        """Boot a sandbox from any image, or from the root disk of a template or snapshot."""
        return replies.Connection.of(await self.creator.create(body.request()), self.node)

    @operation("GET", "/v2/sandboxes", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: queries.SandboxPage) -> list[replies.Listed]:
        """List sandboxes. The header X-Next-Token leads to the next page."""
        found = await self.orchestrator.search(query.query(call.caller.team))
        return [replies.Listed.of(r, self.node) for r in query.cut(found, call.headers, lambda r: (r.started_at, r.id))]

    @operation("GET", "/sandboxes", status=200, access=Access.TEAM)
    async def running(self, call: Call, query: queries.RunningSandboxes) -> list[replies.Listed]:
        """List all running sandboxes in one reply, newest first."""
        return [replies.Listed.of(r, self.node) for r in await self.orchestrator.search(query.query(call.caller.team))]

    @operation("GET", "/sandboxes/{id}", status=200, access=Access.TEAM)
    async def get(self, call: Call, query: queries.WaitForStored) -> replies.Detail:
        """Describe a sandbox."""
        record, stored = await self.orchestrator.is_stored(call.id, query.seconds(has_store=self.has_store))
        detail = replies.Detail.of(record, self.node)
        detail.stored = stored
        return detail

    @operation("GET", "/sandboxes/{id}/metrics", status=200, access=Access.TEAM)
    async def metrics(self, call: Call, query: queries.Period) -> list[replies.Metric]:
        """Take a sample of the guest's use of processor, memory and disk, and list those taken so far."""
        history = await self.orchestrator.usage(call.id)
        return [replies.Metric.of(*sample) for sample in history.between(query.start, query.end)]

    @operation("DELETE", "/sandboxes/{id}", status=204, access=Access.TEAM)
    async def kill(self, call: Call) -> None:
        """End a sandbox, running or paused."""
        await self.orchestrator.kill(call.id)

    @operation("POST", "/sandboxes/{id}/timeout", status=204, access=Access.TEAM)
    async def set_timeout(self, call: Call, body: bodies.SetTimeout) -> None:
        """Set how much longer a sandbox may run."""
        await self.orchestrator.set_timeout(call.id, body.timeout)

    @operation("PUT", "/sandboxes/{id}/network", status=204, access=Access.TEAM)
    async def set_network(self, call: Call, body: UpdateNetwork) -> None:
        """Replace the policy that says where a sandbox may connect."""
        await self.orchestrator.set_egress(call.id, body.egress(body.allow_internet_access), body.model_extra)

    @operation("GET", "/sandboxes/{id}/connections", status=200, access=Access.TEAM)
    async def connections(self, call: Call) -> Connections:
        """List where a sandbox has connected, and what it was denied."""
        return Connections.of(await self.orchestrator.connections(call.id))

    @operation("POST", "/sandboxes/{id}/connect", "/v2/sandboxes/{id}/connect", status=(200, 201), access=Access.TEAM)
    async def connect(self, call: Call, body: bodies.Connect) -> replies.Connection:
        """Resume a paused sandbox (201), or extend the life of a running one."""
        record, resumed = await self.orchestrator.connect(call.id, body.timeout, body.start())
        if resumed:
            call.status = 201
        return replies.Connection.of(record, self.node)

    @operation("POST", "/sandboxes/{id}/resume", status=201, access=Access.TEAM)
    async def resume(self, call: Call, body: bodies.Connect) -> replies.Connection:
        """Resume a paused sandbox."""
        return replies.Connection.of(await self.orchestrator.resume(call.id, body.timeout, body.start()), self.node)

    @operation("POST", "/sandboxes/{id}/pause", status=204, access=Access.TEAM, stores=True)
    async def pause(self, call: Call, body: bodies.Pause) -> None:
        """Save a sandbox durably and stop its VM."""
        captured = await self.orchestrator.pause(
            call.id, memory=body.memory, require_healthy=body.require_healthy_guest
        )
        call.durations_s["freeze"] = captured.freeze_s

    @operation("PUT", "/sandboxes/{id}/paused-retention", status=204, access=Access.TEAM)
    async def set_paused_retention(self, call: Call, body: bodies.SetRetention) -> None:
        """Set how long a sandbox may stay paused before it is deleted."""
        await self.orchestrator.set_paused_retention(call.id, body.paused_retention_seconds)

    @operation("POST", "/sandboxes/{id}/fork", status=201, idempotent=True, access=Access.TEAM)
    async def fork(self, call: Call, body: bodies.Fork) -> list[replies.ForkOutcome]:
        """Start copies of a sandbox. Each succeeds or fails alone."""
        children, captured = await self.forker.fork(call.id, body.count, body.timeout)
        if captured:
            call.durations_s["freeze"] = captured.freeze_s
        return [replies.ForkOutcome.of(child, self.node) for child in children]

    @operation("POST", "/sandboxes/{id}/rollback", status=204, access=Access.TEAM)
    async def roll_back(self, call: Call, body: bodies.Rollback) -> None:
        """Put a sandbox back to a snapshot, under the same id and tokens."""
        await self.orchestrator.roll_back(call.id, body.snapshot_id, boot=not body.memory)
