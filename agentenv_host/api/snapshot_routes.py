"""The routes that make, list and delete snapshots. A name may hold a slash."""

from agentenv_host.api import bodies, queries, replies
from agentenv_host.api.operations import Call, Operations
from agentenv_host.plugin.errors import NotFoundError

operations = Operations()


@operations.add("POST", "/sandboxes/{id}/snapshots", status=201)
async def create(call: Call, body: bodies.TakeSnapshot) -> replies.Snapshot:
    """Save a sandbox durably, and let it run on. The snapshot's id works as a template."""
    template, captured = await call.agent.orchestrator.snapshot(call.id, body.name, memory=body.memory)
    call.durations_s["freeze"] = captured.freeze_s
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
async def get(call: Call, query: queries.Patience) -> replies.SnapshotDetail:
    """Describe a snapshot and its layers."""
    agent = call.agent
    patience_s = query.seconds(has_store=bool(agent.depot))
    template, stored = await agent.names.get(call.id), False
    if agent.depot and not template.recipe and (name := template.stored_as or template.snapshot_id):
        stored = await agent.depot.is_stored(name, patience_s, is_ours=not template.stored_as)
    if stored and template.stored_as:
        async with agent.catalog.hold() as hold:
            await agent.library.resolve(template.reference, hold)
    manifest = await agent.catalog.peek(template.snapshot_id, template.source)
    if not (manifest or template.stored_as):
        raise NotFoundError(f"{template.reference!r} has been evicted or deleted")
    return replies.SnapshotDetail.with_manifest(template, manifest, stored=stored)


@operations.add("DELETE", "/templates/{id:.+}", status=204)
async def delete(call: Call) -> None:
    """Delete a snapshot or a template. Sandboxes that came from it are not affected."""
    await call.agent.names.delete(call.id)
