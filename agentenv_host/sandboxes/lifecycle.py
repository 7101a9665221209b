"""The states of a sandbox and the ways between them. No I/O."""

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
    DONE = "done"
    FAILED = "failed"


TRANSITIONS = {
    (State.STARTING, Event.DONE): State.RUNNING,
    (State.STARTING, Event.FAILED): State.GONE,
    (State.RUNNING, Event.CAPTURE): State.CAPTURING,
    (State.CAPTURING, Event.DONE): State.RUNNING,
    (State.CAPTURING, Event.FAILED): State.RUNNING,
    (State.RUNNING, Event.PAUSE): State.PAUSING,
    (State.PAUSING, Event.DONE): State.PAUSED,
    (State.PAUSING, Event.FAILED): State.RUNNING,
    (State.RUNNING, Event.REWIND): State.REWINDING,
    (State.REWINDING, Event.DONE): State.HIBERNATED,
    (State.REWINDING, Event.FAILED): State.RUNNING,
    (State.PAUSED, Event.RESUME): State.RESUMING,
    (State.RESUMING, Event.DONE): State.RUNNING,
    (State.RESUMING, Event.FAILED): State.PAUSED,
    (State.RUNNING, Event.HIBERNATE): State.HIBERNATING,
    (State.HIBERNATING, Event.DONE): State.HIBERNATED,
    (State.HIBERNATING, Event.FAILED): State.RUNNING,
    (State.HIBERNATED, Event.WAKE): State.WAKING,
    (State.WAKING, Event.DONE): State.RUNNING,
    (State.WAKING, Event.FAILED): State.HIBERNATED,
    (State.HIBERNATED, Event.PAUSE): State.PAUSED,
    (State.HIBERNATED, Event.KILL): State.GONE,
    (State.RUNNING, Event.KILL): State.GONE,
    (State.PAUSED, Event.KILL): State.GONE,
}

REACHABLE = frozenset({State.RUNNING, State.CAPTURING})
"""Traffic goes straight to the guest. In the other passing states it waits for the outcome."""


def after(state: State, event: Event) -> State:
    try:
        return TRANSITIONS[state, event]
    except KeyError:
        raise ConflictError(f"cannot {event} a sandbox that is {state}") from None
