"""Request bodies, in E2B's spelling. Unknown fields are ignored, since newer SDKs send more.

A known field that we cannot honour is refused if ignoring it would weaken isolation or lose data.
"""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from agentenv_host.api.drive_bodies import AttachedDrive, VolumeMount
from agentenv_host.api.network_bodies import INTERNET_ACCESS, Network
from agentenv_host.plugin.builder import Disks
from agentenv_host.plugin.operations import MAX_METADATA_KEYS, Body, CpuCount, DiskMib, MemoryMib, Name, Timeout
from agentenv_host.plugin.vmm import MAX_DRIVES
from agentenv_host.sandboxes.records import Policy
from agentenv_host.sandboxes.requests import CreateRequest
from agentenv_host.templates.resolver import Start

MAX_RETENTION_S = 100 * 366 * 86400
MAX_FORKS = 100
MAX_METADATA_CHARACTERS = 64 << 10
HIBERNATE_KEY = "agentenv.hibernateAfterSeconds"
"""In the metadata, for the SDKs, which cannot send a field of ours."""


def _small(metadata: dict[str, str]) -> dict[str, str]:
    if sum(len(key) + len(value) for key, value in metadata.items()) > MAX_METADATA_CHARACTERS:
        raise ValueError(f"keys and values may have {MAX_METADATA_CHARACTERS} characters in all")
    return metadata


def _settable(environment: dict[str, str]) -> dict[str, str]:
    for name, value in environment.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name[:64]!r} cannot be an environment variable: it is empty, or has = or NUL")
    return environment


Retention = Annotated[int, Field(ge=1, le=MAX_RETENTION_S)]


class _Starting(Body):
    timeout: Timeout = 300
    memory: bool = True
    cpu_count: CpuCount | None = None
    memory_mb: MemoryMib | None = Field(default=None, alias="memoryMB")

    def start(self) -> Start:
        return Start(not self.memory, self.cpu_count, self.memory_mb)


class Connect(_Starting):
    pass


class _AutoResume(Body):
    enabled: bool = False


class NewSandbox(_Starting):
    metadata: Annotated[dict[str, str], Field(max_length=MAX_METADATA_KEYS), AfterValidator(_small)] | None = None
    env_vars: Annotated[dict[str, str], AfterValidator(_settable)] | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _AutoResume | None = None
    paused_retention_seconds: Retention | None = None
    hibernate_after_seconds: Timeout | None = None
    network: Network | None = None
    allow_internet_access: bool | None = Field(default=None, validation_alias=INTERNET_ACCESS)
    disk_size_mb: DiskMib | None = Field(default=None, alias="diskSizeMB")
    attached_drives: Annotated[list[AttachedDrive], Field(max_length=MAX_DRIVES)] | None = None
    iam: Any = None
    volume_mounts: Annotated[list[VolumeMount], Field(max_length=MAX_DRIVES)] | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.iam:
            raise ValueError("iam is not supported")
        if self.auto_resume and self.auto_resume.enabled and self.auto_pause and not self.auto_pause_memory:
            raise ValueError("autoResume needs the memory that autoPauseMemory: false would drop")
        paths = [drive.wanted().mount_path for drive in self.attached_drives or []]
        if len(set(paths)) < len(paths):
            raise ValueError("two drives have the same mountPath")
        if len(set(paths := paths + [mount.path for mount in self.volume_mounts or []])) < len(paths):
            raise ValueError("a volume has the same path as another, or as a drive")
        self._hibernate_after_s()
        return self

    def _hibernate_after_s(self) -> int | None:
        if self.hibernate_after_seconds is not None or (text := (self.metadata or {}).get(HIBERNATE_KEY)) is None:
            return self.hibernate_after_seconds
        if not re.fullmatch("[0-9]{1,7}", text):
            raise ValueError(f"the metadata's {HIBERNATE_KEY} must be a whole number")
        return int(text)

    def _request(self, template: str, *, cold: bool) -> CreateRequest:
        drives = sorted((drive.wanted() for drive in self.attached_drives or []), key=lambda drive: drive.mount_path)
        disks = Disks(self.disk_size_mb, tuple(drives)) if self.disk_size_mb or drives else None
        policy = Policy(
            timeout_s=self.timeout,
            on_timeout=("pause" if self.auto_pause_memory else "pause-disk") if self.auto_pause else "kill",
            auto_resume=bool(self.auto_resume and self.auto_resume.enabled),
            paused_retention_s=self.paused_retention_seconds,
            hibernate_after_s=self._hibernate_after_s(),
        )
        network = self.network or Network()
        return CreateRequest(
            template,
            policy,
            Start(cold or not self.memory, self.cpu_count, self.memory_mb, disks, cold),
            private_ports=not network.allow_public_traffic,
            host_mask=network.mask_request_host,
            metadata=self.metadata or {},
            environment=self.env_vars or {},
            egress=network.egress(self.allow_internet_access),
            network=network.model_extra or {},
            volumes=tuple(mount.wanted() for mount in self.volume_mounts or []),
        )


class Create(NewSandbox):
    template_id: Name = Field(alias="templateID")

    def request(self) -> CreateRequest:
        return self._request(self.template_id, cold=False)


class CreateCold(NewSandbox):
    image: Name
    extra_boot_args: str | None = None

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if self.extra_boot_args:
            raise ValueError("extraBootArgs is not supported")
        return self

    def request(self) -> CreateRequest:
        return self._request(self.image, cold=True)


class SetTimeout(Body):
    timeout: Timeout


class SetRetention(Body):
    paused_retention_seconds: Retention | None


class Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


class Fork(Body):
    count: int = Field(default=1, ge=1, le=MAX_FORKS)
    timeout: Timeout = 300


class TakeSnapshot(Body):
    name: str | None = None
    memory: bool = True


class Rollback(Body):
    snapshot_id: Name = Field(alias="snapshotID")
    memory: bool = True
