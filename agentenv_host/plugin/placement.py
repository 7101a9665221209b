"""Choosing the node on which a sandbox runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Placing:
    action: Literal["create", "resume"]
    """A fork's children that do not fit on their parent's node are placed as a create."""
    template: str
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Only of a create."""
    layers: Sequence[str] = ()
    """Only of a resume: their keys in the snapshot store."""


@dataclass(frozen=True)
class Candidate:
    """A node's own answer, given just now."""

    node_id: str
    vm_count: int
    """With those that are waiting to start there, or are on their way."""
    free_bytes: int
    held: float
    """From 0 to 1, how much of the layers it has. One that it reads lazily counts half."""
    lack: str | None
    """Why it has no room just now. It would put the sandbox in its queue."""
    labels: Mapping[str, str] = field(default_factory=dict)
