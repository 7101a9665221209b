"""The memory density provider."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from agentenv_host.plugin.provider import Provider


@dataclass(frozen=True)
class Balloon:
    """A balloon device. These are fixed at boot, and every snapshot of the VM inherits them."""

    free_page_reporting: bool
    """Where the VMM has it."""
    deflate_on_oom: bool


class Density(Provider, ABC):
    @abstractmethod
    def balloon(self) -> Balloon | None:
        """The device for a VM that is about to boot."""
