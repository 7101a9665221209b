"""The routes that make, list and delete snapshots. A name may hold a slash."""

from dataclasses import dataclass

from agentenv_host.api import bodies, queries, replies
from agentenv_host.plugin.callers import Access, scoped
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.sandboxes.orchestrator import Orchestrator
from agentenv_host.snapshots.sizes import Holder, Sizes
from agentenv_host.templates.names import TemplateNames
from agentenv_host.templates.resolver import Resolver


class ListedSnapshot(replies.Snapshot):
    """Its sizes are null if it is not on this host."""

    metadata: dict[str, str]
    disk_bytes: int | None
    memory_bytes: int | None
    freeable_bytes: int | None


@dataclass(frozen=True)
class SnapshotRoutes:
    orchestrator: Orchestrator
    names: TemplateNames
    resolver: Resolver
    sizes: Sizes
    has_store: bool

    @operation("POST", "/sandboxes/{id}/snapshots", status=201, idempotent=True, access=Access.TEAM, stores=True)
    async def create(self, call: Call, body: bodies.TakeSnapshot) -> replies.Snapshot:
        """Save a sandbox durably, and let it run on. The snapshot's id works as a template."""
        template, captured = await self.orchestrator.snapshot(call.id, body.name, memory=body.memory)
        call.durations_s["freeze"] = captured.freeze_s
        return replies.Snapshot.of(template)

    @operation("GET", "/snapshots", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: queries.SnapshotPage) -> list[ListedSnapshot]:
        """List snapshots, newest first. The header X-Next-Token leads to the next page."""
        found = await self.names.page(
            of_sandboxes=True,
            sandbox_id=query.sandbox_id,
            reference=query.name,
            after=query.next_token,
            limit=query.limit + 1,
            metadata=query.metadata,
        )
        page = query.cut(found, call.headers, lambda t: (t.created_at, t.reference))
        holdings = await self.sizes.of([Holder(scoped(each.reference), each.snapshot_id) for each in page])
        return [
            ListedSnapshot(**dict(replies.Snapshot.of(template)), metadata=metadata, **vars(holding))
            for template, metadata, holding in zip(page, await self.names.metadata_of(page), holdings, strict=True)
        ]

    @operation("GET", "/snapshots/{id:.+}", status=200, access=Access.TEAM)
    async def get(self, call: Call, query: queries.WaitForStored) -> replies.SnapshotDetail:
        """Describe a snapshot and its layers."""
        wait_s, template = query.seconds(has_store=self.has_store), await self.names.get(call.id, "snapshot")
        stored, manifest = await self.resolver.is_stored(template, wait_s), await self.resolver.manifest_of(template)
        if not (manifest or template.stored_as):
            raise NotFoundError(f"{template.reference!r} has been evicted or deleted")
        return replies.SnapshotDetail.with_manifest(template, manifest, stored=stored)

    @operation("DELETE", "/templates/{id:.+}", status=204, access=Access.TEAM)
    async def delete(self, call: Call) -> None:
        """Delete a snapshot or a template. Sandboxes that came from it are not affected."""
        await self.names.delete(call.id)
