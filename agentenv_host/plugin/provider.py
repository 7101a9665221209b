"""What every kind of provider has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Report = Callable[[str], None]
"""Takes one line of progress for a person to read."""


@dataclass(frozen=True)
class Check:
    """One thing that a provider needs of the host."""

    need: str
    met: bool
    fix: str
    met_by_setup: bool = False
    """`agentenv setup` supplies it, so its absence does not stop setup from choosing the provider."""
    optional: bool = False
    """The provider runs without it, less well. `agentenv doctor` warns."""


@dataclass(frozen=True)
class Demand:
    """What `agentenv doctor --sandboxes` asks the host to hold at once."""

    sandboxes: int
    memory_mib: int
    """Of each."""
    max_files: int
    """The hard limit on descriptors that the agent and each of its daemons get."""
    max_files_fix: str
    """How to raise that, with `{}` for the number."""


class Provider:
    """A named implementation of one part of the host. Making one must be cheap and change nothing."""

    name: str
    rank: int = 0
    """`auto` picks the highest rank among the providers whose checks are met."""

    def checks(self) -> Sequence[Check]:
        """Look at the host, and change nothing."""
        return ()

    def checks_for(self, demand: Demand) -> Sequence[Check]:
        """The same for the limits that many sandboxes run into. Only `doctor` asks, and only a chosen provider."""
        return ()

    async def set_up(self, report: Report) -> None:
        """Fetch or build what the provider needs. `agentenv setup` calls this, perhaps many times."""

    async def start(self) -> None:
        """Called once, on the chosen provider, before any other use."""

    async def stop(self) -> None:
        """Called as the agent exits. Running VMs must be left working."""
