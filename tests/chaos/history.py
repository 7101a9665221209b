"""What the clients of a chaos run saw, when each fault lasted, and what was left at the end. No I/O."""

from dataclasses import dataclass, field

from pydantic import TypeAdapter

APPEND, CREATE, FORK, SNAPSHOT, PAUSE, RESUME = "append", "create", "fork", "snapshot", "pause", "resume"
DESCRIBE, LIST, KILL, DELETE = "describe", "list", "kill", "delete snapshot"
KINDS = CREATE, APPEND, PAUSE, RESUME, FORK, SNAPSHOT, KILL, DELETE, DESCRIBE, LIST


@dataclass(frozen=True)
class Call:
    """One request and its reply. Times are seconds on the clients' one clock."""

    kind: str
    subject: str
    """A sandbox's id or, for a create and a delete, a snapshot's name."""
    began: float
    ended: float
    status: int | None
    """None if there was no reply."""
    via: str = ""
    """The node that the request was sent to."""
    node: str = ""
    """The node that the reply says has the sandbox."""
    made: tuple[str, ...] = ()
    """Sandboxes or a snapshot, which start with the subject's log."""
    number: int = 0
    """What an append adds to the guest's log. No two calls have the same."""
    memory: tuple[int, ...] = ()
    disk: tuple[int, ...] = ()
    """The whole log after an append, as the guest has it in its memory and reads it from its disk."""
    listed: tuple[str, ...] = ()
    state: str = ""
    stored: bool = False
    ending: str = ""
    """The reply was a 404 from the API, with this reason or else `unknown`."""
    error: str = ""

    @property
    def succeeded(self):
        return self.status is not None and self.status < 300

    @property
    def was_refused(self):
        """The API promises that nothing has changed."""
        return self.status is not None and (400 <= self.status < 500 or self.status == 503)


@dataclass(frozen=True)
class Fault:
    name: str
    target: str
    began: float
    ended: float
    """When the target was back at work."""
    is_node_outage: bool
    """If so, the cluster may give the node up."""


@dataclass
class History:
    late_s: float
    """How long after its client gave up a call may still take effect."""
    rejoin_s: float
    """How long a node that is back may take to end the sandboxes that were given up."""
    calls: list[Call] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    healed_at: float = 0
    """The calls after this are the audit, which uses all that should exist, and then deletes it."""
    holders: dict[str, list[str]] = field(default_factory=dict)
    """Before the audit, the sandboxes that each node has a record of as running."""
    vms: dict[str, int] = field(default_factory=dict)
    """And how many VMs it has."""
    at_first: list[str] = field(default_factory=list)
    """The objects that are there without any client's doing: the layers of each node's `base`, and their pins."""
    at_last: list[str] = field(default_factory=list)
    """The objects, etcd keys, layer files and VMs that there are after the audit."""


JSON = TypeAdapter(History)
