"""What is kept in etcd, and under which keys. This is a stored format. No I/O."""

from typing import Literal

from pydantic import Field

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.cluster import Parcel
from agentenv_host.plugin.cpu import Processor
from agentenv_host.plugin.sandboxes import Ending
from agentenv_host.plugin.stored import Stored, Team
from agentenv_plugins.cluster.etcd import Range, under

State = Literal["running", "paused", "stored", "locked"]
"""`paused`: only on its node's disk. `stored`: any node can resume it. `locked`: stored, and its node is resuming it.

Stored and locked sandboxes have a parcel.
"""


PROTOCOL = 2
"""Of this node. Those of the first release have 1: they keep no index, and watch every sandbox's entry."""


class _Value(Stored):
    format: Literal[1] = 1


class Member(_Value):
    id: str
    url: str
    platform: str
    drained: bool
    labels: dict[str, str]
    services: dict[str, str] = Field(default={}, exclude_if=lambda services: not services)
    """The URLs that its plugins have announced."""
    other_platforms: tuple[str, ...] = ()
    processor: Processor | None = None
    protocol: int = 1

    @property
    def runs_first_release(self) -> bool:
        """It signs no bodies, takes no share of a fork, and holds no requests during a move."""
        return self.protocol == 1

    def can_restore(self, parcel: Parcel) -> bool:
        """A node of the first release has no `processor`, and could not read a manifest that has one."""
        if parcel.processor and (not self.processor or self.processor.obstacle_to(parcel.processor)):
            return False
        return parcel.platform in (None, self.platform, *self.other_platforms)


class Entry(_Value):
    node: str
    state: State
    template: str
    started_at: float
    team: Team = DEFAULT_TEAM


class Owned(_Value):
    """A row of a node's index. It is written in the transaction that writes the entry."""

    state: State


class Owner(_Value):
    """Says that a node may own sandboxes. Unlike its membership, it outlasts the node."""

    indexed: bool
    """Whether its index has them all."""


class Tombstone(_Value):
    """What remains of an ended sandbox, until its lease expires."""

    node: str
    """The node that has the full record of the ending."""
    template: str
    started_at: float
    ending: Ending
    team: Team = DEFAULT_TEAM


class Removed(_Value):
    """Says that a node's pins may have been taken away. The node itself deletes this, once it has renewed them."""


class StoredParcel(_Value):
    parcel: Parcel


class Keys:
    """A node watches `membership`, `names` and its own index. The rest are read on demand."""

    def __init__(self, cluster_name: str) -> None:
        root = self._root = f"/{cluster_name}"
        self.identity = f"{root}/live/id"
        self.members = f"{root}/live/nodes/"
        self.owners = f"{root}/live/owners/"
        self.entries = f"{root}/live/sandboxes/"
        self.templates = f"{root}/live/templates/"
        self.templates_changed = f"{root}/live/templates-changed"
        self.parcels = f"{root}/parcels/"
        self.tombstones = f"{root}/ended/"
        self.leases = f"{root}/leases/"
        self.removed = f"{root}/removed/"
        self.plugins = f"{root}/plugins/"
        self.membership = Range(self.identity, under(self.owners).end)
        self.names = under(f"{root}/live/templates")

    def index_of(self, node_id: str) -> str:
        return f"{self._root}/owned/{node_id}/"

    def receipts_of(self, node_id: str) -> str:
        return f"{self._root}/receipts/{node_id}/"
