"""The body of a create, and the SDK's handle for its reply. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

import e2b
from e2b.api.client.models import SandboxNetworkConfig
from e2b.api.client.types import Unset
from e2b.sandbox.sandbox_api import SandboxLifecycle, SandboxNetworkOpts, build_lifecycle_config, build_network_config
from packaging.version import Version

SandboxT = TypeVar("SandboxT")


@dataclass(frozen=True)
class Drive:
    """A disk besides the root disk."""

    mount_path: str
    source: str | None = None
    """An image, a template or a snapshot. Without one the drive is empty, and must be writable."""
    read_only: bool = True
    sub_path: str = ""
    size_mb: int | None = None

    def fields(self, number: int) -> dict[str, object]:
        place = {"driveID": f"drive-{number}", "mountPath": self.mount_path, "subPath": self.sub_path}
        source = {"image": self.source} if self.source else None
        return without_none({**place, "source": source, "readOnly": self.read_only, "diskSizeMB": self.size_mb})


class Settings(TypedDict, total=False):
    """Of a new sandbox."""

    timeout: int | None
    metadata: Mapping[str, str] | None
    envs: Mapping[str, str] | None
    allow_internet_access: bool | None
    secure: bool | None
    network: SandboxNetworkOpts | None
    lifecycle: SandboxLifecycle | None
    cpu_count: int | None
    memory_mb: int | None
    disk_size_mb: int | None
    drives: Sequence[Drive]
    volume_mounts: Mapping[str, e2b.Volume | e2b.AsyncVolume | str] | None
    """By path, a volume or its name."""
    hibernate_after: int | None
    """In seconds."""


_PLAIN_FIELDS = {
    "timeout": "timeout",
    "metadata": "metadata",
    "envs": "envVars",
    "allow_internet_access": "allow_internet_access",
    "secure": "secure",
    "cpu_count": "cpuCount",
    "memory_mb": "memoryMB",
    "disk_size_mb": "diskSizeMB",
    "hibernate_after": "hibernateAfterSeconds",
}


def body_of(settings: Mapping[str, Any]) -> dict[str, object]:
    for name in sorted(settings.keys() - Settings.__annotations__.keys()):
        raise TypeError(f"a sandbox has no setting {name!r}")
    lifecycle, network = (
        build_lifecycle_config(settings.get("lifecycle")),
        build_network_config(settings.get("network")),
    )
    volumes = (settings.get("volume_mounts") or {}).items()
    mounts = [{"name": volume if isinstance(volume, str) else volume.name, "path": path} for path, volume in volumes]
    fields = {theirs: settings.get(ours) for ours, theirs in _PLAIN_FIELDS.items()} | {
        "network": SandboxNetworkConfig(**network).to_dict() if network else None,
        "autoPause": lifecycle.auto_pause,
        "autoPauseMemory": lifecycle.auto_pause_memory,
        "autoResume": None if isinstance(lifecycle.auto_resume, Unset) else lifecycle.auto_resume.to_dict(),
        "pausedRetentionSeconds": (settings.get("lifecycle") or {}).get("paused_retention"),
        "attachedDrives": [drive.fields(number) for number, drive in enumerate(settings.get("drives", ()))] or None,
        "volumeMounts": mounts or None,
    }
    return without_none(fields)


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not (value is None or isinstance(value, Unset))}


def handle_of(kind: type[SandboxT], reply: Mapping[str, Any], config: e2b.ConnectionConfig) -> SandboxT:
    """As the SDK's own create makes it. From an id alone, it is good only for calls to the agent's API."""
    sandbox_id, token = reply["sandboxID"], reply.get("envdAccessToken")
    headers = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(config.envd_port), "X-Access-Token": token}
    options: dict[str, Any] = config.get_api_params() | {"request_timeout": config.request_timeout or 0}
    fields = {
        "sandbox_id": sandbox_id,
        "sandbox_domain": reply.get("domain"),
        "envd_version": Version(reply.get("envdVersion", "0")),
        "envd_access_token": token,
        "traffic_access_token": reply.get("trafficAccessToken"),
        "connection_config": e2b.ConnectionConfig(extra_sandbox_headers=without_none(headers), **options),
    }
    return kind(**fields)
