"""Which node owns a sandbox, on a host that has a snapshot store and perhaps a cluster."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Literal

from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.cluster.uploader import Uploader
from agentenv_host.plugin.cluster import Cluster, Fork, Parcel, Resident, Spread
from agentenv_host.plugin.placement import Placing
from agentenv_host.plugin.stored import Stored
from agentenv_host.plugin.vmm import VmmIdentity
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.ownership import Ownership
from agentenv_host.sandboxes.records import Record
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state import metrics

_CLUSTER_STATES: dict[State, Literal["running", "paused"]] = {
    State.RUNNING: "running",
    State.CAPTURING: "running",
    State.HIBERNATED: "running",
    State.PAUSED: "paused",
}


class ReleasedSandbox(Stored):
    """A parcel's record. This is a stored format."""

    format: Literal[1] = 1
    record: Record
    stored_as: str


def resident(record: Record, state: State) -> Resident:
    seen_as = _CLUSTER_STATES.get(state)
    return Resident(record.id, record.template, record.started_at, seen_as or "passing", record.released, record.team)


def platform_name(vmm: VmmIdentity) -> str:
    return f"{vmm.name} {vmm.version} on {vmm.cpu}"


class ClusterOwnership(Ownership):
    def __init__(self, cluster: Cluster | None, remote: RemoteSnapshots, uploader: Uploader, catalog: Catalog) -> None:
        self._cluster = cluster
        self._remote = remote
        self._uploader = uploader
        self._catalog = catalog

    @property
    def has_peers(self) -> bool:
        return bool(self._cluster and self._cluster.has_peers)

    def notice(self, sandbox_id: str) -> None:
        if self._cluster:
            self._cluster.notice(sandbox_id)

    async def admit(self, records: Sequence[Record]) -> None:
        if self._cluster:
            with metrics.phase("cluster"):
                await self._cluster.admit([resident(record, State.STARTING) for record in records])

    async def upload(self, record: Record) -> None:
        await self._uploader.upload(record.snapshot_id)
        self.notice(record.id)

    async def spreading(self, parent: Record, timeout_s: int) -> AbstractAsyncContextManager[Spread]:
        assert self._cluster
        parcel = await self._parcel(parent.for_other_nodes(), await self._remote.name_of(parent.snapshot_id), ())
        placing = Placing("create", parent.template, parent.metadata)
        return self._cluster.spreading(Fork(parcel, timeout_s), placing, partial(self.upload, parent))

    def request_upload(self, record: Record) -> None:
        if record.paused and not record.released:
            self._uploader.request(record.snapshot_id)

    async def can_release(self, record: Record) -> bool:
        return bool(record.paused and await self._remote.contents(record.snapshot_id))

    async def is_stored(self, record: Record) -> bool:
        return self._cluster.is_offered(record.id) if self._cluster else await self.can_release(record)

    async def offer(self, record: Record) -> None:
        if record.released and self._cluster:
            contents = await self._remote.contents(record.snapshot_id)
            assert contents, "only a stored snapshot is released"
            await self._cluster.offer(record.id, await self._parcel(record, *contents))

    async def _parcel(self, record: Record, stored_as: str, layers: Sequence[str]) -> Parcel:
        manifest = await self._catalog.peek(record.snapshot_id)
        platform = manifest.memory.platform if manifest and manifest.memory else None
        needs = (platform_name(platform.vmm), platform.processor) if platform else (None, None)
        return Parcel(ReleasedSandbox(record=record, stored_as=stored_as).model_dump_json(), layers, *needs)

    async def lock(self, record: Record) -> None:
        if record.released and self._cluster:
            with metrics.phase("cluster"):
                await self._cluster.lock(record.id)

    async def claim(self, record: Record) -> None:
        if record.released and self._cluster:
            with metrics.phase("cluster"):
                await self._cluster.claim(record.id)
