"""What is kept in etcd, and under which keys. This is a stored format. No I/O."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from agentenv_host.plugin.cluster import Parcel
from agentenv_host.plugin.sandboxes import Ending

State = Literal["running", "paused", "stored", "locked"]
"""A paused one is on its node alone. A stored one has a parcel; so has a locked one, which its node is resuming."""


class _Value(BaseModel):
    """Unknown fields are ignored, so that nodes can be upgraded one at a time."""

    model_config = ConfigDict(frozen=True)
    format: Literal[1] = 1


class Member(_Value):
    id: str
    url: str
    platform: str
    drained: bool
    labels: dict[str, str]


class Entry(_Value):
    node: str
    state: State
    template: str
    started_at: float


class Grave(_Value):
    node: str
    """The one that knows the rest."""
    template: str
    started_at: float
    ending: Ending


class Package(_Value):
    parcel: Parcel


class Keys:
    """Every node watches all under `live`. The rest is read when it is needed."""

    def __init__(self, cluster_name: str) -> None:
        root = f"/{cluster_name}"
        self.live = f"{root}/live"
        self.identity = f"{self.live}/id"
        self.members = f"{self.live}/nodes/"
        self.entries = f"{self.live}/sandboxes/"
        self.templates = f"{self.live}/templates/"
        self.templates_changed = f"{self.live}/templates-changed"
        self.parcels = f"{root}/parcels/"
        self.graves = f"{root}/ended/"
