"""The states of a sandbox, and which request may start in which. No I/O.

A sandbox at rest is running, paused or hibernated, and its record alone says which. An event puts it in a transient
state. When that ends, in success or failure, it is again whatever its record says.
"""

import enum

from agentenv_host.plugin.errors import ConflictError


class State(enum.StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    CAPTURING = "capturing"
    PAUSING = "pausing"
    REWINDING = "rewinding"
    """The first half of a rollback. The second is a waking."""
    PAUSED = "paused"
    RESUMING = "resuming"
    HIBERNATING = "hibernating"
    HIBERNATED = "hibernated"
    WAKING = "waking"
    GONE = "gone"


class Event(enum.StrEnum):
    CAPTURE = "capture"
    PAUSE = "pause"
    RESUME = "resume"
    REWIND = "rewind"
    HIBERNATE = "hibernate"
    WAKE = "wake"
    KILL = "kill"


TRANSITIONS = {
    (State.RUNNING, Event.CAPTURE): State.CAPTURING,
    (State.RUNNING, Event.PAUSE): State.PAUSING,
    (State.RUNNING, Event.REWIND): State.REWINDING,
    (State.PAUSED, Event.RESUME): State.RESUMING,
    (State.RUNNING, Event.HIBERNATE): State.HIBERNATING,
    (State.HIBERNATED, Event.WAKE): State.WAKING,
    (State.HIBERNATED, Event.PAUSE): State.PAUSED,
    (State.HIBERNATED, Event.KILL): State.GONE,
    (State.RUNNING, Event.KILL): State.GONE,
    (State.PAUSED, Event.KILL): State.GONE,
}

REACHABLE = frozenset({State.RUNNING, State.CAPTURING})
"""Traffic goes straight to the guest. In the other transient states it waits for the outcome."""


def after(state: State, event: Event) -> State:
    try:
        return TRANSITIONS[state, event]
    except KeyError:
        raise ConflictError(f"cannot {event} a sandbox that is {state}") from None
