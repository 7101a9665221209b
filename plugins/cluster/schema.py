"""What is kept in etcd, and under which keys. This is a stored format. No I/O."""

from typing import Literal

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.cluster import Parcel
from agentenv_host.plugin.cpu import Processor
from agentenv_host.plugin.sandboxes import Ending
from agentenv_host.plugin.stored import Stored, Team

State = Literal["running", "paused", "stored", "locked"]
"""`paused`: only on its node's disk. `stored`: any node can resume it. `locked`: stored, and its node is resuming it.

Stored and locked sandboxes have a parcel.
"""


class _Value(Stored):
    format: Literal[1] = 1


class Member(_Value):
    id: str
    url: str
    platform: str
    drained: bool
    labels: dict[str, str]
    other_platforms: tuple[str, ...] = ()
    processor: Processor | None = None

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


class Tombstone(_Value):
    """What remains of an ended sandbox, until its lease expires."""

    node: str
    """The node that has the full record of the ending."""
    template: str
    started_at: float
    ending: Ending
    team: Team = DEFAULT_TEAM


class StoredParcel(_Value):
    parcel: Parcel


class Keys:
    """Every node watches the keys under `live`. The rest are read on demand."""

    def __init__(self, cluster_name: str) -> None:
        root = f"/{cluster_name}"
        self.live = f"{root}/live"
        self.identity = f"{self.live}/id"
        self.members = f"{self.live}/nodes/"
        self.entries = f"{self.live}/sandboxes/"
        self.templates = f"{self.live}/templates/"
        self.templates_changed = f"{self.live}/templates-changed"
        self.parcels = f"{root}/parcels/"
        self.tombstones = f"{root}/ended/"
        self.plugins = f"{root}/plugins/"
