"""How a plugin stores an event in the same transaction as the change that it reports."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from agentenv_host.plugin.idempotency import Write
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation
from agentenv_host.plugin.provider import Provider
from agentenv_host.plugin.sandboxes import Ending, Summary

EventKind = Literal["created", "updated", "paused", "resumed", "checkpointed", "killed"]


@dataclass(frozen=True)
class LifecycleEvent:
    """A change that clients can see. Hibernating and waking are not among those."""

    kind: EventKind
    sandbox: Summary
    """As the change leaves it. If its record was lost, it has no size."""
    running_since: float
    """The Unix time of its create, or of its last resume."""
    was_paused: bool = False
    """Before the change."""
    template_version: str | None = None
    ending: Ending | None = None
    """Of one that is killed, for whatever reason."""
    snapshot: str | None = None
    """The name of a checkpoint."""


class Outbox(Provider, ABC):
    """Every one that is offered is used. It starts before the agent ends the sandboxes whose VMs died without it."""

    @abstractmethod
    def write(self, event: LifecycleEvent) -> Write:
        """The event has happened only if the transaction of the returned write is committed. It must be quick."""

    def operations(self, nodes: Nodes | None) -> Sequence[Operation]:
        """Routes to add to the API. It is called once the host has joined its cluster, if it has one."""
        return ()
