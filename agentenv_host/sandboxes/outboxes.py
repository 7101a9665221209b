"""Turns changes of records into lifecycle events, and those into the writes of the plugins' outboxes. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from sqlite3 import Connection

from agentenv_host.plugin.idempotency import Write
from agentenv_host.plugin.outbox import EventKind, LifecycleEvent, Outbox
from agentenv_host.plugin.sandboxes import Ending, Summary
from agentenv_host.sandboxes.endings import EndedSandbox
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.records import Record

_what_clients_set = attrgetter("end_at", "policy", "egress", "network")


@dataclass(frozen=True)
class Outboxes:
    _outboxes: Sequence[Outbox]

    def created(self, records: Sequence[Record], also: Write) -> Write:
        return self._write([_event("created", record, record.state) for record in records], also)

    def changed(self, before: Record, after: Record) -> Write:
        if before.paused != after.paused:
            return self._write([_event("paused" if after.paused else "resumed", after, before.state)])
        is_updated = _what_clients_set(before) != _what_clients_set(after)
        return self._write([_event("updated", after, before.state)] if is_updated else [])

    def checkpointed(self, record: Record, snapshot: str, also: Write) -> Write:
        return self._write([_event("checkpointed", record, record.state, snapshot=snapshot)], also)

    def killed(self, record: Record, ending: Ending) -> Write:
        return self._write([_event("killed", record, record.state, ending=ending)])

    def lost(self, ended: EndedSandbox) -> Write:
        """For one whose record is damaged or on a dead node. Any other end was reported by its own node."""
        summary = Summary(ended.id, str(State.GONE), ended.template, ended.metadata, None, None, team=ended.team)
        event = LifecycleEvent("killed", summary, ended.started_at, ending=ended.ending)
        return self._write([event] if ended.ending.host_fault else [])

    def _write(self, events: Sequence[LifecycleEvent], *also: Write) -> Write:
        writes = [*also, *(outbox.write(event) for event in events for outbox in self._outboxes)]

        def write_all(db: Connection) -> None:
            for write in writes:
                write(db)

        return write_all


def _event(
    kind: EventKind, record: Record, before: State, *, ending: Ending | None = None, snapshot: str | None = None
) -> LifecycleEvent:
    summary, since = record.summary(State.GONE if ending else record.state), record.resumed_at or record.started_at
    return LifecycleEvent(kind, summary, since, before is State.PAUSED, record.template_version, ending, snapshot)
