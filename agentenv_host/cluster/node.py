"""This agent, as its cluster provider sees it."""

import asyncio
from collections.abc import Collection, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agentenv_host.cluster import layout, shared_templates
from agentenv_host.cluster.inheritance import inherit_templates
from agentenv_host.cluster.ownership import ReleasedSandbox, platform_name, resident
from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.cluster import Confirm, Fork, Names, Node, Parcel, RemoteChild, Resident
from agentenv_host.plugin.errors import AgentenvError, MovedError, NotFoundError, host_failure
from agentenv_host.plugin.files import write_whole
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.placement import Candidate, Placing
from agentenv_host.plugin.proxy import Router
from agentenv_host.plugin.sandboxes import Ending
from agentenv_host.plugin.vmm import Vmm
from agentenv_host.plugin.volumes import Volumes
from agentenv_host.sandboxes.endings import EndedError, EndedSandbox
from agentenv_host.sandboxes.fork import Forker
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.restore import resume
from agentenv_host.sandboxes.sandbox import Sandbox, SandboxServices
from agentenv_host.state import logs, metrics
from agentenv_host.state.config import Config
from agentenv_host.state.database import Database
from agentenv_host.templates.names import TemplateNames
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.capacity import Claim

CLUSTER_ID = "cluster_id"
"""The file in the home that says whose templates and released sandboxes this node has."""


async def stand_alone(host: Host, registry: Registry) -> None:
    """From here it belongs to no cluster, so joining one shares what it has rather than replace that."""
    (host.home / CLUSTER_ID).unlink(missing_ok=True)
    for sandbox_id in [sandbox.record.id for sandbox in registry if sandbox.record.released]:
        with suppress(NotFoundError, MovedError):
            async with registry.locked(sandbox_id) as sandbox:
                await sandbox.set_released(False)


@dataclass
class ThisNode(Node):
    id: str
    host: Host
    config: Config
    plugins: PluginManager
    vmm: Vmm
    services: SandboxServices
    registry: Registry
    router: Router
    admission: Admission
    names: TemplateNames
    remote: RemoteSnapshots
    forker: Forker
    database: Database
    volumes: Volumes | None

    def __post_init__(self) -> None:
        self.platform, self.processor = platform_name(self.vmm.identity()), self.vmm.processor
        versions = self.vmm, *self.vmm.other_versions().values()
        names = {platform_name(vmm.identity()) for each in versions for vmm in (each, each.without_cpu_template())}
        self.other_platforms = sorted(names - {self.platform})

    @property
    def drained(self) -> bool:
        return self.admission.drained

    # Sandboxes.

    def sandbox_ids(self) -> Collection[str]:
        return [sandbox.record.id for sandbox in self.registry]

    def resident(self, sandbox_id: str) -> Resident | None:
        sandbox = self.registry.find(sandbox_id)
        return resident(sandbox.record, sandbox.state) if sandbox else None

    def request_upload(self, sandbox_id: str) -> None:
        if sandbox := self.registry.find(sandbox_id):
            self.services.ownership.request_upload(sandbox.record)

    async def can_release(self, sandbox_id: str) -> bool:
        sandbox = self.registry.find(sandbox_id)
        return bool(sandbox and await self.services.ownership.can_release(sandbox.record))

    async def release(self, sandbox_id: str) -> None:
        async def work() -> None:
            async with self.registry.locked(sandbox_id) as sandbox:
                if await self.services.ownership.can_release(sandbox.record):
                    await sandbox.set_released(True)
                    await self.services.ownership.offer(sandbox.record.for_other_nodes())

        await self._unless_gone(work())

    async def adopt(self, parcel: Parcel) -> None:
        async def work() -> None:
            await self.give_up(theirs.record.id, None)
            with logs.about(theirs.record.id), metrics.operation("adopt"):
                async with self.services.catalog.lease() as lease:
                    snapshot = await self.remote.take(theirs.stored_as, lease)
                    record = theirs.record.changed(snapshot_id=snapshot.id)
                    await self.services.records.save(record, durable=True)
                self.registry.add(sandbox := Sandbox(self.services, record))
                self.services.events.publish(sandbox.summary(), None)

        theirs = ReleasedSandbox.model_validate_json(parcel.record)
        await self.registry.shielded(work())

    async def resume_moved(self, sandbox_id: str, timeout_s: int) -> None:
        async def work() -> None:
            async with self.registry.locked(sandbox_id) as sandbox:
                await resume(sandbox, timeout_s, sandbox.record.size, boot=False, is_moving=True)

        await self.registry.run_operation("resume", work())

    async def give_up(self, sandbox_id: str, ending: Ending | None) -> None:
        async def work() -> None:
            async with self.registry.locked(sandbox_id) as sandbox:
                await (sandbox.end(ending) if ending else sandbox.forget())

        await self._unless_gone(work())

    async def ending_of(self, sandbox_id: str) -> Ending | None:
        error = await self.services.endings.not_found(sandbox_id)
        return error.ended.ending if isinstance(error, EndedError) else None

    async def remember(self, sandbox_id: str, template: str, started_at: float, ending: Ending) -> None:
        team = current_caller().team
        with logs.about(sandbox_id):
            ended = EndedSandbox(id=sandbox_id, team=team, template=template, started_at=started_at, ending=ending)
            await self.services.endings.add(ended, durable=False, also=self.services.outboxes.lost(ended))

    async def _unless_gone(self, work: Coroutine[Any, Any, None]) -> None:
        with suppress(NotFoundError):
            await self.registry.shielded(work)

    # Other nodes' forks.

    def room_for(self, fork: Fork, most: int) -> int:
        return self.forker.room_for(ReleasedSandbox.model_validate_json(fork.parent.record).record, most)

    async def start_children(self, fork: Fork, count: int, confirm: Confirm) -> None:
        def described(child: Record) -> RemoteChild:
            tokens = child.access_token, child.ingress.traffic_token
            return RemoteChild(child.id, child.template, *tokens, self.id, self.config.agent.domain)

        async def report(outcomes: Sequence[Record | AgentenvError]) -> None:
            await confirm([described(each) if isinstance(each, Record) else each for each in outcomes])

        async def work() -> None:
            async with self.services.catalog.lease() as lease:
                parent = theirs.record.changed(snapshot_id=(await self.remote.take(theirs.stored_as, lease)).id)
                await self.forker.fork_for_peer(parent, count, fork.timeout_s, report)

        theirs = ReleasedSandbox.model_validate_json(fork.parent.record)
        await self.registry.run_operation("fork", work())

    # Templates.

    async def introduce(self, cluster_id: str) -> Names | None:
        with suppress(FileNotFoundError):
            if (self.host.home / CLUSTER_ID).read_text().strip() == cluster_id:
                return None
        await stand_alone(self.host, self.registry)
        await self.renew_pins()  # the mark of its removal may have been lost with the cluster's data
        return await shared_templates.encode(await self.names.shareable(), self.remote)

    async def joined(self, cluster_id: str) -> None:
        with host_failure("note the cluster's id"):
            await asyncio.to_thread(write_whole, self.host.home / CLUSTER_ID, f"{cluster_id}\n")

    async def mirror(self, names: Names, *, complete: bool) -> None:
        await self.names.mirror(shared_templates.decode(names), complete=complete)

    # Removing a node.

    async def pins_of(self, node_id: str) -> Sequence[str]:
        return await self.remote.pins.of_node(node_id)

    async def free_pins(self, pins: Sequence[str]) -> Sequence[str]:
        names = layout.manifest_names(map(layout.pinned_key, pins))
        unstored = await inherit_templates(names, self.remote, self.services.catalog, self.database)
        if self.volumes:
            await self.volumes.inherit(names)
        await self.remote.pins.free(pins)
        return unstored

    async def renew_pins(self) -> None:
        async with self.services.catalog.lease() as lease:
            await self.remote.renew_pins(lease)

    # Placement.

    async def candidacy(self, placing: Placing) -> Candidate:
        held = await (self.remote.share_held(placing.layers) if placing.layers else self._share_of(placing.template))
        capacity = self.admission.capacity()
        lack = self.admission.lack(Claim(self.config.sandboxes.memory_mib << 20, 0))
        count = capacity.vm_count + self.admission.waiting_count
        return Candidate(self.id, count, capacity.free, held, lack)

    async def _share_of(self, reference: str) -> float:
        template = await self.names.find(self.config.templates.aliases.get(reference, reference))
        manifest = await self.services.catalog.peek(template.snapshot_id, template.source) if template else None
        return 0 if not manifest else 0.5 if any(layer.remote for layer in manifest.layers()) else 1

    def rank(self, placing: Placing, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        return self.plugins.place(self.host, placing, candidates)

    # Traffic.

    def signer(self, method: str, path: str) -> str | None:
        return self.router.signer(method, path)
