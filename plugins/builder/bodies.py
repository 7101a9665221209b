"""The bodies and queries of the builder's routes, and what the SDKs' steps mean."""

import glob
import itertools
import re
from typing import Annotated, Literal, Self, get_args

from pydantic import Base64Bytes, BaseModel, BeforeValidator, Field, model_validator

from agentenv_host.plugin.builds import FREE_DISK_MIB
from agentenv_host.plugin.images import Credentials
from agentenv_host.plugin.operations import Body, CpuCount, DiskMib, MemoryMib, Name, Text
from agentenv_host.plugin.pages import MAX_PAGE, Page
from agentenv_plugins.builder.guest_commands import login_shell
from agentenv_plugins.builder.jobs import Level, Status
from agentenv_plugins.builder.recipe import (
    MAX_STEPS,
    Copy,
    Env,
    Recipe,
    Run,
    Stage,
    Step,
    UploadHash,
    User,
    Workdir,
    literal_word,
)

Tags = Annotated[list[Name], Field(max_length=100)]


class ReserveBuild(Body):
    name: Name
    tags: Tags | None = None
    cpu_count: CpuCount | None = None
    memory_mb: MemoryMib | None = Field(default=None, alias="memoryMB")
    min_free_disk_mb: DiskMib = FREE_DISK_MIB


class SdkStep(Body):
    type: Literal["RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "USER"]
    args: list[Text] = Field(min_length=1)
    files_hash: UploadHash | None = None
    force: bool | None = None

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        self.step()
        return self

    def step(self) -> Step:
        first, second, third, fourth = (*self.args, "", "", "")[:4]
        label, force = f"{self.type} {' '.join(self.args)}".strip(), bool(self.force)
        match self.type:
            case "RUN":
                return Run(label=f"RUN {first}", force=force, argv=login_shell(first), user=second or None)
            case "WORKDIR":
                return Workdir(label=label, force=force, path=_word(first))
            case "USER":
                return User(label=label, force=force, user=_word(first))
            case "ENV" | "ARG":
                if len(self.args) % 2:
                    raise ValueError(f"{self.type} takes names and values in pairs")
                words = [_word(text) for text in self.args]
                return Env(label=label, force=force, variables=tuple(zip(words[::2], words[1::2], strict=True)))
        if not (second and self.files_hash and re.fullmatch("[0-7]{0,4}", fourth)):
            raise ValueError(
                f"{self.type} takes a source, a destination, perhaps an owner and an octal mode, and filesHash"
            )
        # The upload holds only what a pattern matched, so the folder above the pattern is what is copied.
        folder = "/".join(itertools.takewhile(lambda part: not glob.has_magic(part), first.split("/")))
        return Copy(
            label=label,
            force=force,
            sources=(literal_word(folder or "."),),
            destination=_word(second),
            upload=self.files_hash,
            owner=_word(third) if third else None,
            mode=int(fourth, 8) if fourth else None,
            unpack=self.type == "ADD",
        )


def _word(text: str) -> str:
    """Its variables are replaced, unless the $ has a backslash before it. All else stays as it is."""
    return '"' + re.sub(r'"|\\(?!\$)', r"\\\g<0>", text) + '"'


class RegistryLogin(Body):
    type: Literal["registry"]
    """E2B's logins for AWS and GCP are not supported. Use a credential helper."""
    username: str
    password: str


class StartBuild(Body):
    from_image: Name | None = None
    from_template: Name | None = None
    from_image_registry: RegistryLogin | None = None
    force: bool = False
    steps: list[SdkStep] = Field(default=[], max_length=MAX_STEPS)
    start_cmd: Text | None = None
    ready_cmd: Text | None = None
    recipe: Recipe | None = None
    """Ours, in place of all the above."""
    secrets: dict[Name, Base64Bytes] = Field(default={}, repr=False)
    """For the recipe's mounts, by id. They are never stored."""

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if [self.from_image, self.from_template, self.recipe].count(None) != 2 or (self.recipe and self.steps):
            raise ValueError("give one of fromImage, fromTemplate and recipe, and no steps beside a recipe")
        return self

    def to_recipe(self) -> Recipe:
        return self.recipe or Recipe(
            stages=(Stage(base=self.from_image or self.from_template, steps=tuple(s.step() for s in self.steps)),),
            dialect="e2b",
            force=self.force,
            start_command=self.start_cmd,
            ready_command=self.ready_cmd,
        )

    def credentials(self) -> Credentials | None:
        login = self.from_image_registry
        return Credentials(login.username, login.password) if login else None


class BaseOfBuild(Body):
    name: Name
    force: bool = False


class Pull(Body):
    image: Name
    name: Name | None = None
    if_missing: bool = False


class Push(Body):
    template: Name
    image: Name


class LazyCopy(Body):
    image: Name
    destination: Name


class LogPage(BaseModel):
    logs_offset: int = Field(default=0, ge=0, alias="logsOffset")
    limit: int = Field(default=100, ge=0, le=MAX_PAGE)
    level: Level = "debug"
    """The least that an entry must have. The offset counts only those."""


_COMMAS = BeforeValidator(lambda text: text.split(","))


class JobPage(Page):
    statuses: Annotated[set[Status], _COMMAS] = Field(default_factory=lambda: set(get_args(Status)))


class BuildPage(JobPage):
    tags: Annotated[list[str], Field(max_length=100), _COMMAS] = Field(default=[])


class Named(BaseModel):
    name: str


class Permit(BaseModel):
    permit: str


class Publish(Body):
    public: bool


class AssignTags(Body):
    target: Name
    tags: Tags = Field(min_length=1)


class DeleteTags(Body):
    name: Name
    tags: Tags = Field(min_length=1)
