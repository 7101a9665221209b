"""Reply bodies, in E2B's spelling. The SDKs fail on a missing field, and on any other shape of error.

A field that is not set is left out, which to the SDKs is not always the same as null.
"""

from datetime import datetime
from http import HTTPStatus
from typing import Any, Literal, Self

from aiohttp import web

from agentenv_host.agent.node import Node
from agentenv_host.plugin import envd, errors, sandbox_api, sandboxes
from agentenv_host.plugin.cluster import RemoteChild
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.operations import Reply, moment
from agentenv_host.plugin.templates import Template
from agentenv_host.plugin.vmm import VmmIdentity
from agentenv_host.sandboxes.endings import EndedError, EndedSandbox
from agentenv_host.sandboxes.fork import Outcome
from agentenv_host.sandboxes.records import Record
from agentenv_host.vm.envd_client import Usage


class Ending(Reply):
    reason: sandboxes.Reason
    host_fault: bool
    """If it is set, the outcome of the sandbox's work says nothing about whoever did that work."""
    detail: str
    io_error: str | None

    @classmethod
    def of(cls, ending: sandboxes.Ending, **more: Any) -> Self:
        return cls(**vars(ending), host_fault=ending.host_fault, **more)


class Ended(Ending):
    sandbox_id: str
    template_id: str
    parent_id: str | None
    metadata: dict[str, str]
    started_at: datetime
    ended_at: datetime
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    """Both are what its VMs took of the host, if that is known."""

    @classmethod
    def from_record(cls, gone: EndedSandbox) -> Self:
        names = {"sandbox_id": gone.id, "template_id": gone.template, "parent_id": gone.parent_id}
        times = {"started_at": moment(gone.started_at), "ended_at": moment(gone.ended_at)}
        cpu_s, peak_bytes = (round(gone.used.cpu_s, 3), gone.used.peak_memory_bytes) if gone.used else (None, None)
        used = {"cpu_seconds": cpu_s, "peak_memory_bytes": peak_bytes}
        return cls.of(gone.ending, metadata=gone.metadata, **names, **times, **used)


class Error(Reply):
    code: int
    message: str
    ending: Ended | None = None

    @classmethod
    def of(cls, error: errors.AgentenvError) -> Self:
        reply = cls(code=errors.status_of(error), message=str(error))
        if isinstance(error, EndedError):
            reply.ending = Ended.from_record(error.ended)
        return reply

    def response(self) -> web.Response:
        return web.json_response(self.model_dump(mode="json", by_alias=True, exclude_unset=True), status=self.code)


class NamedError(Reply):
    code: str
    message: str

    @classmethod
    def response_to(cls, error: errors.AgentenvError) -> web.Response:
        status = HTTPStatus(errors.status_of(error))
        name = "unprocessable" if status == 422 else status.name.lower()  # Python's own name for it varies
        return web.json_response(cls(code=name, message=str(error)).model_dump(), status=status)


class _Sandbox(sandbox_api.SandboxReply):
    @classmethod
    def of(cls, record: Record, node: Node) -> Self:
        return cls(**cls._fields(record, node))

    @classmethod
    def _fields(cls, record: Record, node: Node) -> dict[str, Any]:
        names = {"sandbox_id": record.id, "template_id": record.template, "alias": record.template}
        return names | {"client_id": node.id, "envd_version": envd.VERSION}


class Connection(_Sandbox, sandbox_api.Connection):
    @classmethod
    def _fields(cls, record: Record, node: Node) -> dict[str, Any]:
        tokens = {"envd_access_token": record.access_token, "traffic_access_token": record.ingress.traffic_token}
        return super()._fields(record, node) | tokens | {"domain": node.config.agent.domain}

    @classmethod
    def of_remote(cls, child: RemoteChild) -> Self:
        return cls(
            sandbox_id=child.sandbox_id,
            template_id=child.template,
            alias=child.template,
            client_id=child.node_id,
            envd_version=envd.VERSION,
            envd_access_token=child.access_token,
            traffic_access_token=child.traffic_token,
            domain=child.domain,
        )


class MountedVolume(Reply):
    name: str
    path: str
    read_only: bool
    volume_id: str


class Listed(_Sandbox):
    state: Literal["running", "paused"]
    hibernated: bool
    parent_id: str | None
    io_error: str | None
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    metadata: dict[str, str]
    paused_retention_seconds: int | None
    expires_at: datetime | None
    volume_mounts: list[MountedVolume]

    @classmethod
    def _fields(cls, record: Record, node: Node) -> dict[str, Any]:
        return super()._fields(record, node) | {
            "state": "paused" if record.paused else "running",
            "hibernated": record.hibernated,
            "parent_id": record.parent_id,
            "io_error": record.io_error,
            "started_at": moment(record.started_at),
            "end_at": moment(record.end_at),
            "cpu_count": record.size.cpu_count,
            "memory_mb": record.size.memory_mib,
            "disk_size_mb": record.disk_mib,
            "metadata": record.metadata,
            "paused_retention_seconds": record.policy.paused_retention_s,
            "expires_at": moment(record.deadline) if record.paused and record.deadline else None,
            "volume_mounts": [MountedVolume(**dict(mount)) for mount in record.volumes],
        }


class Lifecycle(Reply):
    on_timeout: Literal["kill", "pause"]
    auto_resume: bool


class NetworkState(Reply, extra="allow"):
    """It also has the fields that plugins own."""

    allow_out: tuple[str, ...]
    deny_out: tuple[str, ...]
    allow_public_traffic: bool
    mask_request_host: str | None = None


class Detail(Listed, Connection):
    lifecycle: Lifecycle
    allow_internet_access: bool
    network: NetworkState
    pause_mode: Literal["full", "filesystem"] | None = None
    stored: bool = False
    """It is paused and in the snapshot store, and so would outlive its host."""
    team_id: str
    node_draining: bool

    @classmethod
    def _fields(cls, record: Record, node: Node) -> dict[str, Any]:
        policy, ingress, egress = record.policy, record.ingress, record.egress
        network = NetworkState(
            allow_out=egress.allow,
            deny_out=egress.deny,
            allow_public_traffic=not ingress.traffic_token,
            **node.network_extensions.describe(record.network),
        )
        if ingress.host_mask:
            network.mask_request_host = ingress.host_mask
        lifecycle = Lifecycle(
            on_timeout="kill" if policy.on_timeout == "kill" else "pause", auto_resume=policy.auto_resume
        )
        fields = super()._fields(record, node) | {"lifecycle": lifecycle, "network": network}
        fields["allow_internet_access"] = egress.internet_access
        fields |= {"team_id": record.team, "node_draining": node.admission.drained}
        if record.paused:
            fields["pause_mode"] = "full" if record.paused_with_memory else "filesystem"
        return fields


class ForkOutcome(Reply):
    """Has one of the two."""

    sandbox: Connection | None = None
    error: Error | None = None

    @classmethod
    def of(cls, child: Outcome, node: Node) -> Self:
        if isinstance(child, errors.AgentenvError):
            return cls(error=Error.of(child))
        return cls(sandbox=Connection.of(child, node) if isinstance(child, Record) else Connection.of_remote(child))


class Metric(Usage):
    timestamp: datetime
    timestamp_unix: int

    @classmethod
    def of(cls, at: float, usage: Usage) -> Self:
        return cls.model_validate(usage.model_dump(by_alias=True) | {"timestamp": moment(at), "timestampUnix": int(at)})


class Snapshot(Reply):
    snapshot_id: str
    names: list[str]
    sandbox_id: str | None
    created_at: datetime

    @classmethod
    def of(cls, template: Template) -> Self:
        name, created_at = template.reference, moment(template.created_at)
        return cls(snapshot_id=name, names=[name], sandbox_id=template.sandbox_id, created_at=created_at)


class SnapshotDetail(Snapshot):
    stored: bool
    """It is in the snapshot store, and so would outlive its host. Until then only that host gives the rest."""
    cpu_count: int | None = None
    memory_mb: int | None = None
    added_bytes: int | None = None
    disk_layers: list[str] | None = None
    memory_layers: list[str] | None = None
    vmm: VmmIdentity | None = None

    @classmethod
    def with_manifest(cls, template: Template, manifest: Manifest | None, *, stored: bool) -> Self:
        if not manifest:
            return cls(**dict(Snapshot.of(template)), stored=stored)
        return cls(
            **dict(Snapshot.of(template)),
            stored=stored,
            cpu_count=manifest.size.cpu_count,
            memory_mb=manifest.size.memory_mib,
            added_bytes=manifest.added_bytes,
            disk_layers=[layer.id for layer in manifest.disk],
            memory_layers=[layer.id for layer in manifest.memory_layers],
            vmm=manifest.memory.platform.vmm if manifest.memory else None,
        )
