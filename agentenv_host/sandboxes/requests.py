"""From what a client asks for to a new sandbox's record. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from agentenv_host.plugin.builder import Disks, WantedDrive
from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.network_extension import Fields
from agentenv_host.plugin.proxy import Ingress
from agentenv_host.plugin.sandboxes import Proposal
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.volumes import Mount
from agentenv_host.sandboxes.records import Policy, Record
from agentenv_host.state.ids import new_token, now
from agentenv_host.templates.resolver import Source, Start


@dataclass(frozen=True)
class CreateRequest:
    template: str
    policy: Policy
    start: Start = field(default_factory=Start)
    private_ports: bool = False
    host_mask: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    egress: EgressPolicy = field(default_factory=EgressPolicy)
    network: Fields = field(default_factory=dict)
    """The fields that plugins own, as the client sent them."""
    team: str = field(default_factory=lambda: current_caller().team)
    volumes: tuple[Mount, ...] = ()

    def proposal(self, sandbox_id: str) -> Proposal:
        given = self.template, self.metadata, self.environment, self.policy.timeout_s, self.egress
        sources = tuple(drive.image for drive in (self.start.disks or Disks()).drives if drive.image)
        size = self.start.cpu_count, self.start.memory_mib
        return Proposal("create", sandbox_id, (), *given, *size, sources, self.team)

    def as_amended(self, proposal: Proposal) -> "CreateRequest":
        return replace(
            self,
            template=proposal.template,
            policy=self.policy.model_copy(update={"timeout_s": proposal.timeout_s}),
            start=replace(self.start, cpu_count=proposal.cpu_count, memory_mib=proposal.memory_mib),
            metadata=proposal.metadata,
            environment=proposal.environment,
            egress=proposal.egress,
        )

    def with_disks(self, by_source: Mapping[str, Layers]) -> "CreateRequest":
        """For drives whose source is not a template."""
        if not (disks := self.start.disks):
            return self
        drives = tuple(replace(drive, layers=by_source.get(drive.image or "", ())) for drive in disks.drives)
        return replace(self, start=replace(self.start, disks=replace(disks, drives=drives)))

    def with_volumes(self, by_mount: Mapping[Mount, Layers]) -> "CreateRequest":
        """As drives, each after those that its path is in."""
        disks = self.start.disks or Disks()
        added = (WantedDrive(None, each.path, each.read_only, "", None, layers) for each, layers in by_mount.items())
        drives = tuple(sorted((*disks.drives, *added), key=lambda drive: drive.mount_path))
        return replace(self, start=replace(self.start, disks=replace(disks, drives=drives)), volumes=tuple(by_mount))

    def record(self, sandbox_id: str, source: Source) -> Record:
        snapshot = source.snapshot
        defaults = snapshot.manifest.defaults
        return Record(
            id=sandbox_id,
            team=self.team,
            access_token=new_token(),
            template=source.name,
            template_version=source.version,
            ingress=Ingress(new_token() if self.private_ports else None, self.host_mask),
            metadata=dict(self.metadata),
            defaults=defaults.model_copy(update={"environment": {**defaults.environment, **self.environment}}),
            size=source.size,
            disk_mib=snapshot.manifest.disk_mib,
            policy=self.policy,
            egress=self.egress,
            started_at=now(),
            end_at=now(),
            snapshot_id=snapshot.id,
            volumes=self.volumes,
        )


def child_of(parent: Record, child_id: str, timeout_s: int) -> Record:
    return parent.changed(
        id=child_id,
        parent_id=parent.id,
        released=False,
        resumed_at=None,
        used=None,
        connections=None,
        access_token=new_token(),
        ingress=Ingress(parent.ingress.traffic_token and new_token(), parent.ingress.host_mask),
        policy=parent.policy.model_copy(update={"timeout_s": timeout_s}),
        started_at=now(),
    )
