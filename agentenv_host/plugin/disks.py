"""How a plugin gets at the root disk of a sandbox or a snapshot."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import BlockStorage, Layers


@dataclass(frozen=True)
class GuestDisk:
    layers: Layers
    """With all that the guest had written, even if that was still in its memory."""
    manifest: Manifest
    io_error: str | None = None
    """How the host has failed the guest's I/O, if it has."""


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
