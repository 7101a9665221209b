"""How a plugin owns fields of a sandbox's `network`, and has a say in what that sandbox's VMs can reach."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from agentenv_host.plugin.disks import PlatformFile
from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.network import Diversion, EgressPolicy
from agentenv_host.plugin.operations import Body, Operation
from agentenv_host.plugin.provider import Provider

Fields = Mapping[str, Any]
"""A JSON object."""
Run = Callable[[Command], Awaitable[int]]
"""Runs a short command in a guest, and returns its exit code."""


@dataclass(frozen=True)
class Egress:
    """What the networking provider is given for one VM."""

    policy: EgressPolicy
    diversion: Diversion | None = None


class NetworkExtension(Provider):
    """All that are offered are used. Its `name` is stored, and an agent that lacks it starts no VM that needs it."""

    body: ClassVar[type[Body]]
    """Its fields. Each needs a default."""
    fixed: ClassVar[bool] = False
    """Only a create sets them. Otherwise each update of the network replaces them."""

    def operations(self) -> Sequence[Operation]:
        """Routes that share its state."""
        return ()

    async def accept(self, body: Any, policy: EgressPolicy) -> Fields:
        """What to keep in the sandbox's record, which forks copy. It may refuse by raising.

        For a sandbox of which it keeps nothing, `describe`, `prepare_guest` and `attach` are not called.
        """
        return dict(body.model_dump(mode="json", by_alias=True, exclude_defaults=True))

    def describe(self, stored: Fields) -> Fields:
        """What the sandbox's info shows under `network`."""
        return stored

    async def attach(self, sandbox_id: str, stored: Fields, egress: Egress) -> Egress:
        """Before a VM of the sandbox runs, after each update, and as an agent adopts the VM."""
        return egress

    async def prepare_guest(self, sandbox_id: str, stored: Fields, run: Run) -> None:
        """Once a guest has been greeted, and before an update is applied to a running one."""

    def guest_files(self) -> Sequence[PlatformFile]:
        """All that `prepare_guest` may write, which lists of changes leave out. A path may have several contents."""
        return ()

    async def detach(self, sandbox_id: str) -> None:
        """Its VM has ended, or no longer needs this. It must not raise, even if that sandbox was never attached."""

    async def recovered(self, running: Collection[str]) -> None:
        """The agent has started, and no other sandboxes have a VM."""
