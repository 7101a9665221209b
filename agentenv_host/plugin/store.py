"""The snapshot store: objects that all the nodes of a cluster can reach."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.provider import Provider


class SnapshotStore(Provider, ABC):
    """A key is words of letters, digits and `-`, joined by slashes. No key is a folder of another.

    Its own methods block, are called from many threads, and raise UnavailableError. What one has done is at once
    seen by every later call on every node, lists included: safe collection depends on that.
    """

    location: str
    """One line, which differs between stores that hold different objects."""

    @abstractmethod
    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        """Durably, and whole or not at all, even if `chunks` raises."""

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def has(self, key: str) -> bool: ...

    @abstractmethod
    def keys(self, folder: str) -> list[str]:
        """All that start with `folder` and a slash."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """If it is there."""

    @abstractmethod
    def blob(self, key: str, digest: str, size: int) -> Blob:
        """With an address, by which the block server reads it lazily. No I/O."""
