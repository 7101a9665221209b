"""What plugins are told about sandboxes."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.network import EgressPolicy


@dataclass(frozen=True)
class Summary:
    sandbox_id: str
    state: str
    """At rest: running, paused, hibernated or gone. Any other is passing, and a later release may add some."""
    template: str
    metadata: Mapping[str, str]
    cpu_count: int | None
    memory_mib: int | None
    """Both are None only while the state is "proposed", and the size is left to the template."""
    parent_id: str | None = None
    """The sandbox that it was forked from."""
    team: str = DEFAULT_TEAM


@dataclass(frozen=True)
class Proposal:
    """A sandbox that is about to run. To amend it, return `dataclasses.replace(proposal, ...)`."""

    action: Literal["create", "fork", "resume"]
    sandbox_id: str
    others: Sequence[Summary]
    """All that are not paused, and those proposed before it. So a limit on their number holds in a burst."""

    # The rest can be amended, in a create only.
    template: str
    metadata: Mapping[str, str]
    environment: Mapping[str, str]
    timeout_s: int
    egress: EgressPolicy
    cpu_count: int | None
    memory_mib: int | None
    """None leaves it to the template, which has not been looked up or pulled yet."""
    drive_sources: Sequence[str] = ()
    """The images, templates and snapshots that a create mounts as drives. They cannot be amended."""
    team: str = DEFAULT_TEAM
    """Nor can this."""


class Reason(enum.StrEnum):
    """Why a sandbox ended."""

    KILLED = "killed"
    EXPIRED = "expired"
    GUEST_CRASH = "guest_crash"
    STOPPED = "stopped"
    HOST_OOM = "host_oom"
    IO_ERROR = "io_error"
    VMM_FAILURE = "vmm_failure"
    NODE_LOST = "node_lost"


@dataclass(frozen=True)
class Ending:
    reason: Reason
    detail: str
    """In the agent's own words, never a guest's."""
    io_error: str | None = None
    """How the host had failed its disks or its snapshot before that, if it had."""

    @property
    def host_fault(self) -> bool:
        """Whether the outcome of its work says nothing about whoever did that work."""
        return bool(self.io_error) or self.reason not in (Reason.KILLED, Reason.EXPIRED, Reason.GUEST_CRASH)


@dataclass(frozen=True)
class Transition:
    at: float
    """Unix time."""
    sandbox: Summary
    """With its new state."""
    before: str | None
    """None as it first appears."""
    ending: Ending | None = None
    """Set once it is gone, unless it never came to run or has moved to another node."""
