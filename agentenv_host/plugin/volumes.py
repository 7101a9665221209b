"""How a plugin keeps volumes: disks that sandboxes mount as drives, and that outlive them."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from agentenv_host.plugin.builder import Resolver
from agentenv_host.plugin.disks import DiskServices
from agentenv_host.plugin.idempotency import Database
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.startup import Envd
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.stored import Stored


class Mount(Stored):
    """A volume in a sandbox. This is part of a stored format."""

    name: str
    path: str
    read_only: bool = False
    volume_id: str = ""
    """Empty in a request."""


@dataclass(frozen=True)
class Mounter:
    """A sandbox that has volumes, or asks for them."""

    sandbox_id: str
    team: str
    metadata: Mapping[str, str]


class Volumes(Protocol):
    """A sandbox has its volumes from its start to its end, paused or not. One without any causes no call.

    If the sandbox does not exist when a block of `mounting` or `forking` ends, it has failed to start.
    """

    def operations(self) -> Sequence[Operation]: ...

    def mounting(
        self, mounter: Mounter, wanted: Sequence[Mount], lease: Lease
    ) -> AbstractAsyncContextManager[Mapping[Mount, Layers]]:
        """For a create. A read-only disk must have nothing in its journal."""

    def forking(
        self, mounter: Mounter, parents: Mapping[Mount, Layers], lease: Lease
    ) -> AbstractAsyncContextManager[Sequence[Mount]]:
        """For a fork, which starts with those disks."""

    async def unmount(self, mounter: Mounter, mount: Mount, disk: Layers | None, lease: Lease) -> None:
        """The sandbox is ending, and has no VM. `disk` is what it leaves, unless it could not write or that is lost.

        The disk must be durable on return, even if the cluster is out of reach. A call may be repeated.
        """

    async def inherit(self, snapshot_ids: Collection[str]) -> None:
        """A node that kept these in the store is being removed. Fetch and keep any that a volume needs, or raise."""

    async def run_forever(self) -> None:
        """Starts once the agent has recovered its sandboxes."""


class KeptSnapshots(Protocol):
    """Snapshots that live for as long as a plugin has a key for them. They are uploaded to the snapshot store.

    A key's first two words are the kind and the id by which `agentenv verify` names its owner.
    """

    async def put(self, key: str, snapshot: Snapshot, team: str) -> None: ...

    async def get(self, key: str, lease: Lease) -> Snapshot | None: ...

    async def delete(self, key: str) -> None: ...

    async def keys(self, prefix: str) -> list[str]: ...

    async def is_unsent(self, key: str) -> bool:
        """Whether it has a snapshot that is not in the store."""

    async def fetch(self, snapshot_id: str, lease: Lease) -> Snapshot | None:
        """By the id that it had on the node that made it. None unless it is in the store."""


@dataclass(frozen=True)
class VolumeServices:
    database: Database
    kept: KeptSnapshots
    disks: DiskServices
    resolver: Resolver
    mounts_of: Callable[[str], Sequence[Mount]]
    """Of a sandbox. Empty if this node does not have it."""
    envd_of: Callable[[str], Envd]
    check_storage: Callable[[str], Awaitable[None]]
    """Raises if that team may store no more."""
    nodes: Callable[[], Nodes] | None
    """In a cluster. Its calls fail until the agent has joined that."""
