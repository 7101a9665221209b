"""What to build. Both the SDKs' templates and Dockerfiles become this. No I/O.

A *word* is as in a Dockerfile: quotes and backslashes group, and $NAME is replaced when the step is reached.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from agentenv_host.plugin.manifest import Defaults, ImageSettings
from agentenv_host.plugin.operations import Text

MAX_STEPS = 1000
MAX_STAGES = 64
MAX_MOUNTS = 100
MAX_EXCLUDES = 100
MAX_VARIABLE_CHARACTERS = 128 << 10
"""Linux starts no program with a longer one."""
UPLOAD_HASH = "[0-9a-f]{16,128}"
SYMBOLIC_MODE = "[ugoa]*([-+=][rwxXstugo]*)+(,[ugoa]*([-+=][rwxXstugo]*)+)*"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

UploadHash = Annotated[str, Field(pattern=f"^{UPLOAD_HASH}$")]
_Id = Annotated[int, Field(ge=0, lt=2**32 - 1)]
_Seconds = Annotated[float, Field(gt=-(2**63) / 1e9, lt=2**63 / 1e9)]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel, populate_by_name=True)


class _Step(_Part):
    label: str
    """How the log shows it."""
    force: bool = False
    """Neither it nor any later step comes from the cache."""


class Mount(_Part):
    """What one step sees at a path, and leaves in no layer. It has no words."""

    kind: Literal["bind", "cache", "tmpfs", "secret", "text"]
    target: Text | None
    """None for a secret that is only a variable."""
    read_only: bool = False
    id: Text = ""
    """Of a cache or a secret."""
    upload: UploadHash | None = None
    origin: int | Text | None = None
    """With `upload` and `source`: what a bind shows, or what a cache starts as."""
    source: Text = ""
    uid: _Id = 0
    gid: _Id = 0
    mode: int = Field(default=0o755, ge=0, le=0o7777)
    size_bytes: int = Field(default=0, ge=0)
    """Of a tmpfs. 0 is half of the memory."""
    variable: Text | None = None
    """That holds the secret."""
    required: bool = False
    """Otherwise a secret that was not given is left out."""
    text: Text = ""


class Run(_Step):
    kind: Literal["run"] = "run"
    argv: tuple[Text, ...] = Field(min_length=1)
    user: Text | None = None
    mounts: tuple[Mount, ...] = Field(default=(), max_length=MAX_MOUNTS)
    offline: bool = False


class Copy(_Step):
    kind: Literal["copy"] = "copy"
    sources: tuple[Text, ...] = Field(min_length=1)
    """Words, which may hold * ? and [. Of a folder, the content is copied."""
    destination: Text
    upload: UploadHash | None = None
    origin: int | Text | None = None
    """Without an upload: the number of an earlier stage, or the name of an image."""
    owner: Text | None = None
    """A word. None is the current user; empty keeps each file's own."""
    mode: int | None = Field(default=None, ge=0, le=0o7777)
    unpack: bool = False
    chown_unpacked: bool = False
    """Whether the owner also applies to what comes out of a tar."""
    symbolic_mode: str | None = Field(default=None, pattern=f"^{SYMBOLIC_MODE}$")
    parents: bool = False
    exclude: tuple[Text, ...] = Field(default=(), max_length=MAX_EXCLUDES)
    link: bool = False
    """This and the two above are COPY's flags."""


class Env(_Step):
    kind: Literal["env"] = "env"
    variables: tuple[tuple[Text, Text], ...]
    """Pairs of words."""
    build_only: bool = False


class Workdir(_Step):
    kind: Literal["workdir"] = "workdir"
    path: Text


class User(_Step):
    kind: Literal["user"] = "user"
    user: Text


Step = Annotated[Run | Copy | Env | Workdir | User, Field(discriminator="kind")]


class _Healthcheck(_Part):
    test: tuple[Text, ...] = ()
    interval_s: _Seconds = 0
    timeout_s: _Seconds = 0
    start_period_s: _Seconds = 0
    start_interval_s: _Seconds = 0
    retries: int = 0


class Settings(_Part):
    """`ImageSettings` as a client sends them."""

    entrypoint: tuple[Text, ...] = ()
    cmd: tuple[Text, ...] = ()
    healthcheck: _Healthcheck | None = None
    stop_signal: Text | None = None
    shell: tuple[Text, ...] = ()
    on_build: tuple[Text, ...] = ()
    exposed_ports: tuple[Text, ...] = ()
    volumes: tuple[Text, ...] = ()
    labels: dict[str, str] = Field(default={})

    @classmethod
    def of(cls, settings: ImageSettings) -> Self:
        in_order = {"exposed_ports": sorted(set(settings.exposed_ports)), "volumes": sorted(set(settings.volumes))}
        return cls.model_validate(settings.model_dump() | in_order)

    def stored(self) -> ImageSettings:
        return ImageSettings.model_validate(self.model_dump())


class Stage(_Part):
    base: int | Text | None
    """The number of an earlier stage, or the name of an image or template. None is an empty disk."""
    steps: tuple[Step, ...] = Field(default=(), max_length=MAX_STEPS)
    settings: Settings | None = None
    """In place of the base's."""
    base_digest: str | None = None
    """Of the base's defaults, if the steps were derived from them."""

    def sources(self) -> Iterator[Copy | Mount]:
        """All that may name an upload or an origin."""
        for step in self.steps:
            yield from step.mounts if isinstance(step, Run) else [step] if isinstance(step, Copy) else []


class Recipe(_Part):
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=MAX_STAGES)
    """The last is the result. The others are built if it needs them."""
    dialect: Literal["docker", "e2b"] = "docker"
    """E2B's adds the account `user`, and starts in the home rather than in /."""
    escape: Literal["\\", "`"] = "\\"
    force: bool = False
    start_command: Text | None = None
    ready_command: Text | None = None
    proxies: dict[Text, Text] = Field(default={})
    """Variables for each step that runs a program. They do not count for the cache."""

    def uploads(self) -> set[str]:
        return {source.upload for stage in self.stages for source in stage.sources() if source.upload}

    def images(self) -> set[str]:
        """The names of all that it starts or copies from, other than its own stages."""
        copied = (source.origin for stage in self.stages for source in stage.sources())
        return {name for name in (*(stage.base for stage in self.stages), *copied) if isinstance(name, str)}


def literal_word(text: str, escape: str = "\\") -> str:
    """The word that stands for exactly this text."""
    return '"' + "".join(escape + c if c in ('"', "$", escape) else c for c in text) + '"'


def check_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not name or "=" in name:
            raise ValueError("a variable's name is empty or has a =")
        if len(value) > MAX_VARIABLE_CHARACTERS:
            raise ValueError(f"the variable {name[:64]} has more than {MAX_VARIABLE_CHARACTERS} characters")


def digest_of(defaults: Defaults) -> str:
    return hashlib.sha256(json.dumps(defaults.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()
