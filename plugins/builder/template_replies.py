"""The replies of the routes that list and tag templates. A template's id is its name."""

from datetime import datetime
from typing import Literal, Self

from agentenv_host.plugin import envd
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.operations import Reply, moment
from agentenv_host.plugin.templates import Template
from agentenv_plugins.builder.jobs import Status


class Alias(Reply):
    template_id: str
    public: bool


class Published(Reply):
    names: list[str]
    """By which other teams know it."""


class Tag(Reply):
    tag: str
    build_id: str
    created_at: datetime


class AssignedTags(Reply):
    tags: list[str]
    build_id: str


class Described(Alias):
    """One tag of a template."""

    build_id: str
    names: list[str]
    aliases: list[str]
    created_at: datetime
    updated_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    envd_version: str
    build_status: Status
    source: str | None
    """The image that it was pulled from."""
    residence: Literal["local", "lazy", "evicted"]
    stored_bytes: int
    """Of its disk's layers, shared ones included."""
    # The SDKs require these, which we do not track.
    created_by: None
    last_spawned_at: None
    spawn_count: int
    build_count: int
    is_default: bool

    @classmethod
    def of(cls, template: Template, manifest: Manifest | None) -> Self:
        layers = manifest.disk if manifest else ()
        return cls(
            template_id=template.name,
            public=template.public,
            build_id=template.build_id,
            names=[template.short_reference],
            aliases=[template.name],
            created_at=moment(template.created_at),
            updated_at=moment(template.created_at),
            cpu_count=manifest.size.cpu_count if manifest else 0,
            memory_mb=manifest.size.memory_mib if manifest else 0,
            disk_size_mb=manifest.disk_mib if manifest else 0,
            envd_version=envd.VERSION,
            build_status="ready",
            source=template.source if template.image else None,
            residence="lazy" if any(layer.remote for layer in layers) else "local" if manifest else "evicted",
            stored_bytes=sum(layer.stored_bytes for layer in layers),
            created_by=None,
            last_spawned_at=None,
            spawn_count=0,
            build_count=1,
            is_default=False,
        )
