"""What to build. Both the SDKs' templates and Dockerfiles become this. No I/O.

A *word* is as in a Dockerfile: quotes and backslashes group, and $NAME is replaced when the step is reached.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from agentenv_host.plugin.operations import Text

MAX_STEPS = 1000
MAX_STAGES = 64
UPLOAD_HASH = "[0-9a-f]{16,128}"


UploadHash = Annotated[str, Field(pattern=f"^{UPLOAD_HASH}$")]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel, populate_by_name=True)


class _Step(_Part):
    label: str
    """How the log shows it."""
    force: bool = False
    """Neither it nor any later step comes from the cache."""


class Run(_Step):
    kind: Literal["run"] = "run"
    argv: tuple[Text, ...] = Field(min_length=1)
    user: Text | None = None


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


class Stage(_Part):
    base: int | Text | None
    """The number of an earlier stage, or the name of an image or template. None is an empty disk."""
    steps: tuple[Step, ...] = Field(default=(), max_length=MAX_STEPS)


class Recipe(_Part):
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=MAX_STAGES)
    """The last is the result. The others are built if it needs them."""
    dialect: Literal["docker", "e2b"] = "docker"
    """E2B's adds the account `user`, and starts in the home rather than in /."""
    escape: Literal["\\", "`"] = "\\"
    force: bool = False
    start_command: Text | None = None
    ready_command: Text | None = None

    def uploads(self) -> set[str]:
        return {step.upload for stage in self.stages for step in stage.steps if isinstance(step, Copy) and step.upload}

    def images(self) -> set[str]:
        """The names of all that it starts or copies from, other than its own stages."""
        copied = (step.origin for stage in self.stages for step in stage.steps if isinstance(step, Copy))
        return {name for name in (*(stage.base for stage in self.stages), *copied) if isinstance(name, str)}


def literal_word(text: str, escape: str = "\\") -> str:
    """The word that stands for exactly this text."""
    return '"' + "".join(escape + c if c in ('"', "$", escape) else c for c in text) + '"'
