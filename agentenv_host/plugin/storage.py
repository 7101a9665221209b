"""The block storage provider: keeps layers, and presents stacks of them as disks and memory images."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from agentenv_host.plugin.provider import Provider


@dataclass(frozen=True)
class Layer:
    """A sealed layer: immutable, durable and shared."""

    id: str
    """A UUID."""
    stored_bytes: int


Layers = tuple[Layer, ...]
"""A stack, lowest first. Its size is that of its top layer."""


class BlockStorage(Provider, ABC):
    """A slot is the number of one VM's place on the host. What is attached to it outlives the agent."""

    layer_format: str
    """Providers with the same format can read each other's layers."""

    @abstractmethod
    async def attach_disk(self, slot: int, layers: Layers) -> Path:
        """The slot's one writable disk, as a file or block device: `layers` under a new upper layer."""

    @abstractmethod
    async def attach_read_only(self, slot: int, layers: Layers) -> Path:
        """A disk that slots may share."""

    @abstractmethod
    async def attach_memory(self, slot: int, key: str, layers: Layers, *, write_open: bool) -> Path:
        """A regular file that never changes, the same inode for the same `key`.

        With `write_open` it can be opened for writing, for a VMM that insists.
        """

    @abstractmethod
    async def release(self, slot: int) -> None:
        """Detach all that the slot has, if anything, and delete its unsealed layers. Its VMM has ended."""

    # The steps of a capture, in order. After a failure at any of them, the next capture is still whole.

    @abstractmethod
    async def flush_disk(self, slot: int) -> None:
        """While the guest runs: make durable what it has written so far."""

    @abstractmethod
    async def switch_disk(self, slot: int) -> None:
        """While it is frozen: send later writes to a new upper layer, under the same open device."""

    @abstractmethod
    async def seal_disk(self, slot: int) -> Layers:
        """Seal every layer switched away from since the last rebase. Unwritten ones are left out."""

    @abstractmethod
    async def rebase_disk(self, slot: int, layers: Layers) -> None:
        """Put `layers`, which hold the same bytes, in place of all that is under the upper layer."""

    @abstractmethod
    async def write_layer(self, layer_id: str, image: BinaryIO, parents: Layers) -> Layer:
        """Store how a sparse file differs from `parents`. A hole in it means unchanged."""

    @abstractmethod
    async def merge_layers(self, layer_id: str, layers: Layers) -> Layer:
        """Make one layer that can stand in for `layers` anywhere in a stack."""

    @abstractmethod
    async def detached_layers(self) -> set[str]:
        """The ids of the stored layers, whole or not, that no slot is using."""

    @abstractmethod
    async def delete_layers(self, layer_ids: Collection[str]) -> None:
        """Delete those that no slot is using."""
