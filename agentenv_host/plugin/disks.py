"""How a plugin gets at the root disk of a sandbox or a snapshot."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from agentenv_host.plugin.errors import HostError, WorkloadError
from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.manifest import Defaults, Manifest, Size
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import BlockStorage, Layers


@dataclass(frozen=True)
class GuestDisk:
    layers: Layers
    """With all that the guest had written, even if that was still in its memory."""
    manifest: Manifest
    io_error: str | None = None
    """How the host has failed the guest's I/O, if it has."""


@dataclass(frozen=True)
class PlatformFile:
    """What the host may write to a guest's root disk, and so is no change by its workload."""

    path: bytes
    content: bytes
    is_appended: bool = False
    """To a file that exists, once or more. Otherwise it is the whole file, and missing folders are made."""


class GuestDisks(Protocol):
    """What they return lasts as long as the lease."""

    def lease(self) -> AbstractAsyncContextManager[Lease]: ...

    async def of_sandbox(self, sandbox_id: str, lease: Lease) -> GuestDisk:
        """A running sandbox is synced and its disk captured. Any other is not woken."""

    async def of_snapshot(self, reference: str, lease: Lease) -> GuestDisk:
        """Or of a template."""

    async def start_of(self, sandbox_id: str, lease: Lease) -> Layers:
        """The disk that it was created or forked with. Raises ConflictError if that is not known."""

    async def template_version(self, sandbox_id: str) -> str | None:
        """Equal, on any node, for sandboxes that descend from the same build of a template. None if it is not known."""

    def slot(self) -> AbstractAsyncContextManager[int]:
        """For `BlockStorage.attach_file`. It is released when the block ends, or after a crash."""

    async def cached(self, key: str, make: Callable[[], Awaitable[Snapshot]], lease: Lease) -> Snapshot:
        """From the cache, or else made once, however many ask at the same time."""


@dataclass(frozen=True)
class DiskServices:
    guests: GuestDisks
    storage: BlockStorage
    filesystem: Filesystem
    platform_files: Callable[[], Sequence[PlatformFile]]
    """Those of the network extensions."""

    async def snapshot_of(self, image: Layers, changes: Layers, disk_mib: int, lease: Lease) -> Snapshot:
        """One that only holds a disk, and that no VM starts from."""
        manifest = Manifest(
            layer_format=self.storage.layer_format,
            size=Size(cpu_count=0, memory_mib=0),
            defaults=Defaults(user="root"),
            disk_mib=disk_mib,
            image=image,
            changes=changes,
        )
        return await lease.add(lambda _: manifest)

    @asynccontextmanager
    async def slot_to(self, doing: str) -> AsyncIterator[int]:
        """As `GuestDisks.slot`. If the host has failed its I/O, that is blamed for an error of the block."""
        async with self.guests.slot() as slot:
            try:
                yield slot
            except (HostError, WorkloadError) as error:
                if fault := await self.storage.fault_of(slot):
                    raise HostError(f"cannot {doing}: {fault.what}") from error
                raise
