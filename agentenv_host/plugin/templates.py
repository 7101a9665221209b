"""A template is a name and a tag for a snapshot, of an image or of a sandbox. No I/O."""

import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BeforeValidator, Field

from agentenv_host.plugin.callers import DEFAULT_TEAM, current_caller
from agentenv_host.plugin.errors import DeniedError, InvalidError, NotFoundError
from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.manifest import Size

DEFAULT_TAG = "default"
BASE = "base"
TAG_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._/-]{{0,255}}(:{TAG_PATTERN})?")
_StrictSize = Annotated[Size, BeforeValidator(lambda given: Size.model_validate(given, extra="forbid"))]


class TemplateSettings(Settings):
    table = "templates"
    live = True
    fixed = "cache_mib", "disk_gib", "parallel_transfers", "parallel_builds", "max_jobs", "ready_timeout_s"
    cache_mib: int = Field(default=100 << 10, ge=0)
    """For all that can be fetched or made again."""
    disk_gib: int = Field(default=16, ge=1, le=1024)
    """The filesystem that images are converted into."""
    aliases: dict[str, str] = Field(default={})
    """From the name of an image or template to the one to use in its place."""
    prepared_sizes: list[_StrictSize] = Field(default=[])
    """Besides the default size, those for which `agentenv setup` captures a shared guest."""
    own_capture_after: int = Field(default=8, ge=0)
    """How many starts on the shared guest earn a template a capture of its own. Zero is never."""
    image_metadata_key: str | None = None
    parallel_transfers: int = Field(default=4, ge=1)
    parallel_builds: int = Field(default=4, ge=1)
    max_jobs: int = Field(default=1000, ge=1)
    step_timeout_s: int = Field(default=3600, ge=1)
    ready_timeout_s: int = Field(default=600, ge=1)


@dataclass(frozen=True)
class Template:
    name: str
    tag: str
    snapshot_id: str | None = None
    source: str | None = None
    """In place of a snapshot: the pinned image to pull, or another node's snapshot. It is also its key in the cache."""
    sandbox_id: str | None = None
    """What it was captured from. None for an image."""
    recipe: str | None = None
    """For `base`, the digest of what it was made from."""
    build_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    created_at: float = field(default_factory=lambda: round(time.time(), 6))  # as clients see it
    image: str | None = None
    """What was asked for, of which `source` is the answer."""
    public: bool = False
    """Every team may use it. They may use `base` in any case."""
    team: str = DEFAULT_TEAM
    """Its owner. To any other team its `name` is TEAM/NAME, unless the owner is the default team."""

    @property
    def stored_as(self) -> str | None:
        """The name in the snapshot store, if it is another node's snapshot."""
        return self.source.split()[1] if self.source and not self.image else None

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.tag}"

    @property
    def short_reference(self) -> str:
        return self.name if self.tag == DEFAULT_TAG else self.reference


def split_reference(reference: str, default_tag: str = DEFAULT_TAG) -> tuple[str, str]:
    """A colon before a slash belongs to a registry's port."""
    name, colon, tag = reference.rpartition(":")
    return (name, tag or default_tag) if colon and "/" not in tag else (reference, default_tag)


def check_name(reference: str, what: str = "template") -> None:
    if not _NAME.fullmatch(reference):
        hint = "use NAME or NAME:TAG, of letters, digits and . _ -, in at most 256 and 128 characters"
        raise InvalidError(f"{reference[:200]!r} cannot name a {what}", hint=hint)


def check_own(template: Template) -> None:
    if template.team != current_caller().team:
        raise DeniedError(f"only the team {template.team} can change {template.name!r}", hint="build on it instead")


def not_found(reference: str, what: str = "template", *, hint: str | None = None) -> NotFoundError:
    hint = "run agentenv setup" if split_reference(reference) == (BASE, DEFAULT_TAG) else hint
    return NotFoundError(f"{what} {reference[:400]!r} not found: it does not exist", hint=hint)
