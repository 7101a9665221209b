"""Snapshots, and the leases that protect them from garbage collection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.storage import Layer


@dataclass(frozen=True)
class Snapshot:
    id: str
    manifest: Manifest
    vmm_state: bytes | None


Lookup = Callable[[str], Manifest]


class Lease(ABC):
    """Protects the snapshots and layers that its methods take or return, inside an `async with` block."""

    @abstractmethod
    async def get(self, snapshot_id: str) -> Snapshot: ...

    @abstractmethod
    async def add(self, build: Callable[[Lookup], Manifest], vmm_state: bytes | None = None) -> Snapshot:
        """Add a snapshot. It becomes durable with the transaction that first refers to it.

        `build` sees its parents as they are at this instant, so it inherits any compaction they have had.
        """

    @abstractmethod
    async def keep(self, ids: Iterable[str]) -> None:
        """Protect layers that are in no snapshot yet, or objects of the snapshot store."""

    @abstractmethod
    async def new_layer_id(self) -> str: ...

    @abstractmethod
    async def cached(self, key: str) -> Snapshot | None:
        """Look in the cache. This counts as a use of the snapshot, and of the image that it belongs to."""

    @abstractmethod
    async def cache(self, key: str, snapshot: Snapshot, *, of_image: Snapshot | None = None) -> None:
        """Keep a snapshot that can be made again, for as long as there is room and `of_image` exists."""

    @abstractmethod
    async def known_layer(self, key: str) -> Layer | None: ...

    @abstractmethod
    async def remember_layer(self, key: str, layer: Layer) -> None:
        """`known_layer` finds it by `key` for as long as it exists."""
