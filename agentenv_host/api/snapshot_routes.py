"""The routes that make, list and delete snapshots. A name may hold a slash."""

from agentenv_host.api import bodies, queries, replies
from agentenv_host.api.operations import Call, Operations
from agentenv_host.plugin.errors import NotFoundError

operations = Operations()


@operations.add("POST", "/sandboxes/{id}/snapshots", status=201)
async def create(call: Call, body: bodies.TakeSnapshot) -> replies.Snapshot:
    """Save a sandbox durably, and let it run on. The snapshot's id works as a template."""
    template, captured = await call.agent.orchestrator.snapshot(call.id, body.name, memory=body.memory)
    call.headers |= replies.capture_headers(captured)
    return replies.Snapshot.of(template)


@operations.add("GET", "/snapshots", status=200)
async def search(call: Call, query: queries.SnapshotPage) -> list[replies.Snapshot]:
    """List snapshots, newest first. The header X-Next-Token leads to the next page."""
    found = await call.agent.names.page(
        of_sandboxes=True,
        sandbox_id=query.sandbox_id,
        reference=query.name,
        after=query.next_token,
        limit=query.limit + 1,
    )
    return [replies.Snapshot.of(t) for t in query.cut(found, call.headers, lambda t: (t.created_at, t.reference))]


@operations.add("GET", "/snapshots/{id:.+}", status=200)
async def get(call: Call) -> replies.SnapshotDetail:
    """Describe a snapshot and its layers."""
    template = await call.agent.names.get(call.id)
    if not (manifest := await call.agent.catalog.peek(template.snapshot_id, template.source)):
        raise NotFoundError(f"{template.reference!r} has been evicted or deleted")
    return replies.SnapshotDetail.with_manifest(template, manifest)


@operations.add("DELETE", "/templates/{id:.+}", status=204)
async def delete(call: Call) -> None:
    """Delete a snapshot or a template. Sandboxes that came from it are not affected."""
    await call.agent.names.delete(call.id)
