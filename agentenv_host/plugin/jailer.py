"""The jailer provider: gives each slot a user id and a private root, in which the supervisor runs its VMM."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from agentenv_host.plugin.provider import Provider
from agentenv_host.plugin.supervisor import Bind, Limits, Process
from agentenv_host.plugin.vmm import Jail

MAX_SLOTS = 1 << 16


class ManagedJail(Jail, ABC):
    """A jail as the core sees it."""

    process: Process
    """Set by `run`, or by whoever adopts the VM."""

    @abstractmethod
    def create(self, network_namespace: Path, limits: Limits) -> None: ...

    @abstractmethod
    async def expose_all(self, files: Sequence[Bind], *, only_block_devices: bool = False) -> None:
        """As `expose`, for files of the storage provider, whose server may be slow to answer a `stat`."""

    @abstractmethod
    async def apply_changes(self, limits: Limits) -> None:
        """Give a VMM that was started ahead these limits, and all that has been exposed since."""

    @abstractmethod
    async def wipe(self) -> None:
        """As `remove`, but what the slot's next jail will have too, and no VMM could change, may stay."""

    @abstractmethod
    async def remove(self) -> None:
        """Whatever exists of it. Its VMM has ended."""


class Jailer(Provider, ABC):
    @abstractmethod
    def uid_of(self, slot: int) -> int: ...

    @abstractmethod
    def jail_of(self, slot: int, unit: str, vm_id: str) -> ManagedJail:
        """Creates nothing. `unit` is what the supervisor calls the VMM, and `vm_id` labels its output."""
