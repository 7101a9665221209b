"""The memory density provider: takes back from running guests the memory that they do not need."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from agentenv_host.plugin.provider import Provider


@dataclass(frozen=True)
class Balloon:
    """A balloon device. These are fixed at boot, and every snapshot of the VM inherits them."""

    free_page_reporting: bool
    """Where the VMM has it."""
    deflate_on_oom: bool


@dataclass(frozen=True)
class GuestMemory:
    """In bytes, by the guest's own word."""

    total: int
    free: int
    available: int
    """What it could give a new process without hurting others."""
    scattered: int
    """The part of `free` that is in pieces too small for free page reporting."""
    cache: int
    cold_cache: int
    """The part of `cache` that has not been used lately."""
    ballooned: int


class Tenant(ABC):
    """A running VM. It is the same object for as long as that runs. A call that fails raises AgentenvError."""

    sandbox_id: str
    has_balloon: bool
    reports_free_pages: bool
    initial_bytes: int
    """Its `private_bytes` just after its restore. Zero if it was booted, or started by another agent."""

    @property
    @abstractmethod
    def private_bytes(self) -> int:
        """The host's memory that its VMM alone holds, as last measured."""

    @property
    @abstractmethod
    def traffic_at(self) -> float:
        """The monotonic time at which a client's request last began or ended."""

    @abstractmethod
    async def memory(self) -> GuestMemory: ...

    @abstractmethod
    async def is_computing(self) -> bool:
        """Whether its commands are using the processor. Finding out may take a moment."""

    @abstractmethod
    async def drop_cache(self, size_bytes: int) -> None:
        """Have it sync its disks and free up to this much of its cache, coldest first."""

    @abstractmethod
    async def resize_balloon(self, size_bytes: int) -> None:
        """Set the target, which the guest approaches in its own time. Every capture sets it back to zero."""


class Density(Provider, ABC):
    @abstractmethod
    def balloon(self) -> Balloon | None:
        """The device for a VM that is about to boot."""

    @abstractmethod
    def observe(self, tenants: Collection[Tenant], *, under_pressure: bool) -> None:
        """Called with all that run, after each measurement. It must not block, so it starts tasks for its work.

        Unless memory is short, it is not called during a burst of starts.
        """

    @abstractmethod
    async def finish(self) -> None:
        """End those tasks and leave every balloon empty, since the agent is about to let go of its VMs."""
