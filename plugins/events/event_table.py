"""This node's events: storing, listing and expiring them."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection

from agentenv_host.plugin.host import Host
from agentenv_host.plugin.idempotency import Database
from agentenv_host.plugin.sandboxes import Summary
from agentenv_plugins.events import queue
from agentenv_plugins.events.payload import TYPES, Payload
from agentenv_plugins.events.schema import placeholders, position_at
from agentenv_plugins.events.settings import EventSettings

log = logging.getLogger(__name__)

EXPIRE_EVERY_S = 30
EXPIRED_AT_ONCE = 500
"""Creates wait for the database meanwhile."""
_INSERT = "INSERT INTO events VALUES (max(?, (SELECT coalesce(max(position), 0) + 1 FROM events)), ?, ?, ?, ?)"
_COUNT = "INSERT INTO event_bytes VALUES (?1, ?2) ON CONFLICT DO UPDATE SET bytes = bytes + ?2"


@dataclass(frozen=True)
class Selection:
    team: str | None
    """None is any, and needs a sandbox."""
    sandbox_id: str | None = None
    types: tuple[str, ...] = TYPES
    oldest_first: bool = False
    after: int | None = None
    """The position of the last one seen."""


def insert(db: Connection, sandbox: Summary, payloads: Sequence[Payload], at: float) -> None:
    for payload in payloads:
        db.execute(_INSERT, (position_at(at), sandbox.team, payload.type, sandbox.sandbox_id, payload.body))
        db.execute(_COUNT, (sandbox.team, len(payload.body)))


def _positions(db: Connection, wanted: Selection, limit: int) -> list[int]:
    """SQLite reads no more than `limit` entries of the index for each type."""
    conditions: dict[str, object] = {
        "sandbox_id = ?": wanted.sandbox_id,
        "+team = ?" if wanted.sandbox_id else "team = ?": wanted.team,  # the plus picks the sandbox's index
        "position > ?" if wanted.oldest_first else "position < ?": wanted.after,
    }
    given = {condition: value for condition, value in conditions.items() if value is not None}
    statement = f"""
        SELECT position FROM events WHERE {" AND ".join(given)} AND type IN ({placeholders(wanted.types)})
        ORDER BY position {"ASC" if wanted.oldest_first else "DESC"} LIMIT ?
    """
    return [position for (position,) in db.execute(statement, (*given.values(), *wanted.types, limit))]


@dataclass(frozen=True)
class EventTable:
    _host: Host
    _database: Database

    async def positions(self, wanted: Selection, limit: int) -> list[int]:
        return await self._database.run(lambda db: _positions(db, wanted, limit), durable=False)

    async def bodies(self, team: str | None, positions: Sequence[int]) -> dict[int, bytes]:
        """Without those that have expired, or are another team's."""
        statement = f"""
            SELECT position, body FROM events
            WHERE +team = coalesce(?, team) AND position IN ({placeholders(tuple(positions))})
        """
        return await self._database.run(lambda db: dict(db.execute(statement, (team, *positions))), durable=False)

    async def expire(self) -> float:
        """Deletes each team's oldest, until the rest are young and small enough. Returns when to do it again."""
        teams = await self._database.run(
            lambda db: db.execute("SELECT team FROM event_bytes WHERE bytes").fetchall(), durable=False
        )
        for (team,) in teams:
            count, missed = EXPIRED_AT_ONCE, set[str]()
            while count == EXPIRED_AT_ONCE:
                count, behind = await self._database.run(partial(self._expire_some, team=team), durable=False)
                missed.update(behind)
            for webhook_id in missed:
                log.warning("events have expired before they could be delivered to webhook %s", webhook_id)
        return EXPIRE_EVERY_S

    def _expire_some(self, db: Connection, team: str) -> tuple[int, list[str]]:
        """How many it has deleted, and the webhooks that were still owed some of those."""
        settings = self._host.settings(EventSettings)
        oldest, count, last = position_at(time.time() - settings.kept_s), 0, 0
        (total,) = db.execute("SELECT bytes FROM event_bytes WHERE team = ?", (team,)).fetchone()
        for position in (positions := _positions(db, Selection(team, oldest_first=True), EXPIRED_AT_ONCE)):
            if position >= oldest and total <= settings.max_mib << 20:
                break
            total -= db.execute("SELECT length(body) FROM events WHERE position = ?", (position,)).fetchone()[0]
            count, last = count + 1, position
        if not count:
            return 0, []
        behind = queue.owed_up_to(db, team, last)
        db.executemany("DELETE FROM events WHERE position = ?", [(each,) for each in positions[:count]])
        db.execute("UPDATE event_bytes SET bytes = ? WHERE team = ?", (total, team))
        return count, behind
