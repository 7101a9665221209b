"""The block storage provider: keeps layers, and presents stacks of them as disks and memory images."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.provider import Provider
from agentenv_host.plugin.supervisor import Bind


@dataclass(frozen=True)
class Layer:
    """A sealed layer: immutable, durable and shared."""

    id: str
    """A UUID."""
    stored_bytes: int
    remote: bool = False
    """Its data is elsewhere, and is fetched as it is read."""


Layers = tuple[Layer, ...]
"""A stack, lowest first. Its size is that of its top layer."""


@dataclass(frozen=True)
class DiskFault:
    """The host has failed a guest's I/O."""

    what: str
    """A sentence for the sandbox's owner."""
    fatal: bool
    """No request will be served again."""


@dataclass(frozen=True)
class Attachment:
    """A memory image, a writable disk, or else a read-only disk, for a VMM to find at `target`."""

    target: str
    layers: Layers
    memory_key: str | None = None
    drive: int | None = None
    writable: bool = False


class BlockStorage(Provider, ABC):
    """A slot is the number of one VM's place on the host. What is attached to it outlives the agent."""

    layer_format: str
    """Providers with the same format can read each other's layers."""
    allows_truncate = False
    """Whether a writable disk may be truncated to its own size. It may be set as late as `start`."""

    async def prepare_disk(self, slot: int, size_bytes: int) -> Path | None:
        """For a provider whose devices are slow to make: make a blank one, for the slot's root disk to become.

        Nobody opens it before `attach_disk`, which may return another after all.
        """
        return None

    @abstractmethod
    async def attach_disk(self, slot: int, drive: int, layers: Layers) -> Path:
        """A writable disk, as a file or block device: `layers` under a new upper layer. Drive 0 is the root."""

    @abstractmethod
    async def attach_read_only(self, slot: int, layers: Layers) -> Path:
        """A disk that slots may share."""

    async def attach_file(self, slot: int, layers: Layers) -> Path:
        """The same for a process of the host to read. A file is quicker to make than a device, and is not probed."""
        return await self.attach_read_only(slot, layers)

    @abstractmethod
    async def attach_memory(self, slot: int, key: str, layers: Layers, *, write_open: bool) -> Path:
        """A regular file that never changes, the same inode for the same `key`.

        With `write_open` it can be opened for writing, for a VMM that insists.
        """

    async def attach_all(self, slot: int, attachments: Sequence[Attachment]) -> list[Bind]:
        """All that one VM needs. A provider with a server can make it one call."""

        async def attach(each: Attachment) -> Path:
            if each.memory_key is not None:
                return await self.attach_memory(slot, each.memory_key, each.layers, write_open=each.writable)
            if each.drive is not None:
                return await self.attach_disk(slot, each.drive, each.layers)
            return await self.attach_read_only(slot, each.layers)

        return [Bind(await attach(each), each.target, each.writable) for each in attachments]

    def note_restored(self, key: str, layers: Layers, pid: int) -> None:
        """The guest of that VMM has woken from that memory image, so the pages it maps are worth reading ahead."""

    @abstractmethod
    async def release(self, slot: int) -> None:
        """Detach all that the slot has, if anything, and delete its unsealed layers. Its VMM has ended."""

    async def recycle(self, slot: int, size_bytes: int) -> Path | None:
        """As `release` and then `prepare_disk`. A device may be kept, if nothing of its last disk can be read."""
        await self.release(slot)
        return await self.prepare_disk(slot, size_bytes)

    @abstractmethod
    async def trim_page_cache(self) -> None:
        """Called every few seconds: drop what the host caches for one guest alone, or for none."""

    @abstractmethod
    async def faults(self) -> Mapping[int, DiskFault]:
        """By slot, the gravest since each was attached. Called every few seconds."""

    async def fault_of(self, slot: int) -> DiskFault | None:
        """Called before a VM is stopped."""
        return (await self.faults()).get(slot)

    async def written_bytes(self) -> Mapping[int, int]:
        """By slot, the space that its disks' unsealed layers take. Without this, `agentenv df` puts it under other."""
        return {}

    # The steps of a capture, in order. After a failure at any of them, the next capture is still whole.

    @abstractmethod
    async def flush_disk(self, slot: int, drive: int) -> None:
        """While the guest runs: make durable what it has written so far."""

    @abstractmethod
    async def switch_disk(self, slot: int, drive: int) -> None:
        """While it is frozen: send later writes to a new upper layer, under the same open device."""

    @abstractmethod
    async def seal_disk(self, slot: int, drive: int) -> Layers:
        """Seal every layer switched away from since the last rebase. Unwritten ones are left out."""

    @abstractmethod
    async def rebase_disk(self, slot: int, drive: int, layers: Layers) -> None:
        """Put `layers`, which hold the same bytes, in place of all that is under the upper layer."""

    # Disks that outlive their VMs.

    async def upper_of(self, slot: int, drive: int) -> str:
        """An id for the upper layer that the disk now writes to."""
        raise ConflictError(f"the {self.name} storage provider cannot keep a disk after its VM has ended")

    async def salvage_disk(self, upper_id: str) -> Layers:
        """Seal that upper layer and those that followed it, with at least all that was flushed. It may be repeated.

        Its VMM has ended, perhaps with the host, and its slot has not been released.
        """
        raise ConflictError(f"the {self.name} storage provider cannot keep a disk after its VM has ended")

    # Layers.

    async def check_layers(self, layers: Collection[Layer]) -> None:
        """Raise `DamagedError`, as attaching would, if one is missing or cannot be opened. Its data is not read."""

    @abstractmethod
    async def write_layer(self, layer_id: str, image: BinaryIO, parents: Layers) -> Layer:
        """Store how a sparse file differs from `parents`. A hole in it means unchanged. It may be larger."""

    async def write_memory(self, layer_id: str, image: BinaryIO, zeros: Sequence[range], parents: Layers) -> Layer:
        """As `write_layer`, where the holes in `zeros` mean zeros. Filling them, as here, takes memory."""
        for each in zeros:
            await asyncio.to_thread(os.pwrite, image.fileno(), bytes(len(each)), each.start)
        return await self.write_layer(layer_id, image, parents)

    @abstractmethod
    async def merge_layers(self, layer_id: str, layers: Layers) -> Layer:
        """Make one layer that can stand in for `layers` anywhere in a stack."""

    @abstractmethod
    async def disk_bytes(self, layers: Layers) -> int:
        """The size of the disk that they make."""

    async def differing_ranges(self, one: Layers, other: Layers) -> Sequence[range]:
        """Of bytes, in any order. Outside them, and as far as both reach, the two disks are the same."""
        return [] if one == other else [range(min(await self.disk_bytes(one), await self.disk_bytes(other)))]

    async def read_patch(self, layers: Layers, limit_bytes: int) -> MemoryPatch | None:
        """All that the top layers of a memory image change, zeros too. None if that is over the limit, or remote."""
        return None

    @abstractmethod
    async def import_layer(self, layer_id: str, blob: Blob) -> Layer:
        """Take in a layer of `layer_format`. If the blob has an address, the layer may stay remote."""

    @abstractmethod
    async def export_layer(self, layer: Layer, scratch: BinaryIO) -> Blob:
        """The layer as others read it. The blob may live in `scratch`, an empty file that the caller keeps open."""

    def last_fetch_at(self) -> float:
        """When, by the wall clock, a guest last waited for a remote layer. Uploads ask often, from their threads."""
        return 0

    @abstractmethod
    async def limit_fetched(self, limit_bytes: int) -> None:
        """Keep at most this much of the data of remote layers."""

    @abstractmethod
    async def detached_layers(self) -> set[str]:
        """The ids of the stored layers, whole or not, that no slot is using."""

    @abstractmethod
    async def delete_layers(self, layer_ids: Collection[str]) -> None:
        """Delete those that no slot is using."""
