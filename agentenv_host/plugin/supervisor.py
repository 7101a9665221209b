"""Processes that must outlive the agent."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from agentenv_host.plugin.provider import Provider

MAX_OUTPUT_LINES = 500
_LAST_OUTPUT_CHARACTERS = 2048


@dataclass(frozen=True)
class Bind:
    source: Path
    target: str
    writable: bool
    is_file: bool = False
    """It is known to be a regular file, so nobody need wait for its server to say so."""


@dataclass(frozen=True)
class Limits:
    processors: float
    memory_bytes: int
    tasks: int
    disk_bytes_per_s: int
    disk_requests_per_s: int
    """Both hold for each block device, in each direction."""


@dataclass(frozen=True)
class Confinement:
    """The process runs as `uid` without privileges, and sees only `root` and the binds."""

    root: Path
    uid: int
    network_namespace: Path
    binds: Sequence[Bind]
    devices: Sequence[Path]
    """Host nodes of the devices that it may open."""
    disks: Sequence[Path]
    """The block devices among those that are its alone."""
    limits: Limits
    """A supervisor that cannot enforce them says so in its checks."""


@dataclass(frozen=True)
class Program:
    name: str
    """Unique on the machine. Under systemd the unit is this plus `.service`."""
    description: str
    argv: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    confinement: Confinement | None = None
    """None makes a service: it runs as root and, under systemd, must notify when ready, is restarted if it
    dies, and may keep descriptors in the fd store."""
    sandbox_id: str | None = None
    """What its output is labelled with."""


@dataclass(frozen=True)
class Line:
    at: float
    text: str
    """A guest may have written it."""


@dataclass(frozen=True)
class Exit:
    how: Literal["status", "signal", "stopped", "out of memory", "unknown"]
    """A process is "stopped" by someone who asks its supervisor."""
    number: int = 0
    """The status or the signal."""


class Process(ABC):
    pid: int

    @property
    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    async def wait(self) -> None:
        """Return once the process has ended. Any number may wait."""


class Supervisor(Provider, ABC):
    has_aliases = False

    @abstractmethod
    async def run(self, program: Program) -> Process:
        """Start the program, and return once it has been executed."""

    async def add_alias(self, name: str, alias: str, process: Process, sandbox_id: str) -> None:
        """From now on either name will do in every call, and the process's output is labelled with this id."""
        raise NotImplementedError

    @abstractmethod
    async def amend(self, name: str, confinement: Confinement) -> None:
        """Replace the devices and limits of a confined process with these."""

    @abstractmethod
    async def find(self, name: str) -> Process | None:
        """The live process of that name, whichever agent started it."""

    @abstractmethod
    async def is_wanted(self, name: str) -> bool:
        """Whether it runs, or is about to be started again."""

    @abstractmethod
    async def output(self, name: str) -> list[Line]:
        """The last MAX_OUTPUT_LINES that it has printed. They may be forgotten at `end`."""

    async def last_output(self, name: str) -> str:
        """For an error message."""
        return "\n".join(line.text for line in await self.output(name))[-_LAST_OUTPUT_CHARACTERS:].strip()

    @abstractmethod
    async def exit_of(self, name: str) -> Exit:
        """How a confined process ended, whichever agent started it. Ask before `end`."""

    @abstractmethod
    async def end(self, name: str) -> None:
        """End the process if there is one, and return when its name is free again."""
