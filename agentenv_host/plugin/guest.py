"""The guest provider: builds what VMs boot, and the disk of the `base` template, for `agentenv setup`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.provider import Provider, Report


@dataclass(frozen=True)
class GuestFiles:
    kernel: Path  # ELF
    initramfs: Path  # cpio
    tools_image: Path  # a raw, sparse disk with envd, which mounts the root disk when it is greeted


class GuestBuilder(Provider, ABC):
    """Its methods block. What they build stays in `cache`, and is reused while its digest is the same."""

    @abstractmethod
    def guest_digest(self) -> str: ...

    @abstractmethod
    def build_guest(self, cache: Path, filesystem: Filesystem, report: Report) -> GuestFiles: ...

    @abstractmethod
    def base_digest(self) -> str: ...

    @abstractmethod
    def build_base(self, cache: Path, filesystem: Filesystem, report: Report) -> Path:
        """A raw, sparse disk that has the account `user`."""
