"""What this node still owes each webhook: the events past its cursor, and the rows of its queue.

Events move from the one to the other a batch at a time. So storing an event costs the same whatever webhooks there are.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from sqlite3 import Connection
from typing import NamedTuple

from agentenv_host.plugin.idempotency import Database
from agentenv_plugins.events.schema import placeholders
from agentenv_plugins.events.webhook import Webhook

BATCH = 100
MOST_COUNTED = 10_000


class Delivery(NamedTuple):
    position: int
    sandbox_id: str
    failures: int


def _past_cursor(db: Connection, webhook: Webhook, limit: int) -> list[int]:
    statement = f"""
        SELECT position FROM events WHERE team = ? AND position > (SELECT cursor FROM webhooks WHERE id = ?)
        AND type IN ({placeholders(webhook.types)}) ORDER BY position LIMIT ?
    """
    return [position for (position,) in db.execute(statement, (webhook.team, webhook.id, *webhook.types, limit))]


def fill(db: Connection, webhook: Webhook) -> None:
    """Until the queue has a batch of events that have not failed yet."""
    untried = "SELECT count(*) FROM webhook_queue WHERE webhook_id = ? AND due_at = 0"
    if (room := BATCH - db.execute(untried, (webhook.id,)).fetchone()[0]) <= 0:
        return
    new = _past_cursor(db, webhook, room)
    db.executemany("INSERT INTO webhook_queue (position, webhook_id) VALUES (?, ?)", [(n, webhook.id) for n in new])
    reached = new[-1] if len(new) == room else db.execute("SELECT max(position) FROM events").fetchone()[0]
    db.execute("UPDATE webhooks SET cursor = ?1 WHERE id = ?2 AND cursor < ?1", (reached, webhook.id))


def owed_up_to(db: Connection, team: str, position: int) -> list[str]:
    """The ids of the team's webhooks that have not been given all their events up to there."""

    def is_owed(webhook: Webhook) -> bool:
        queued = "SELECT 1 FROM webhook_queue WHERE position <= ? AND webhook_id = ?"
        is_queued = db.execute(queued, (position, webhook.id)).fetchone()
        return bool(is_queued) or any(first <= position for first in _past_cursor(db, webhook, 1))

    rows = db.execute("SELECT record FROM webhooks WHERE team = ?", (team,)).fetchall()
    return [webhook.id for (record,) in rows if is_owed(webhook := Webhook.model_validate_json(record))]


@dataclass(frozen=True)
class Queue:
    _database: Database
    _webhook: Webhook

    async def due(self) -> tuple[list[Delivery], float | None]:
        """What is to be tried now, oldest first; and when the next retry is due, if any is waiting."""

        def select(db: Connection) -> tuple[list[Delivery], float | None]:
            fill(db, self._webhook)
            statement = """
                SELECT position, sandbox_id, failures FROM webhook_queue CROSS JOIN events USING (position)
                WHERE webhook_id = ? AND due_at <= ? ORDER BY due_at LIMIT ?
            """
            rows = db.execute(statement, (self._webhook.id, time.time(), 2 * BATCH))
            earliest = "SELECT min(due_at) FROM webhook_queue WHERE webhook_id = ?"
            return sorted(Delivery(*row) for row in rows), db.execute(earliest, (self._webhook.id,)).fetchone()[0]

        return await self._database.run(select, durable=False)

    async def body(self, position: int) -> bytes | None:
        """None if it has expired."""
        statement = "SELECT body FROM events WHERE position = ?"
        row = await self._database.run(lambda db: db.execute(statement, (position,)).fetchone(), durable=False)
        return row[0] if row else None

    async def settle(self, delivered: Collection[int], retry_at: Mapping[int, float]) -> None:
        """Both are by position."""
        row = "WHERE position = ? AND webhook_id = ?"

        def update(db: Connection) -> None:
            db.executemany(f"DELETE FROM webhook_queue {row}", [(each, self._webhook.id) for each in delivered])
            failed = [(at, position, self._webhook.id) for position, at in retry_at.items()]
            db.executemany(f"UPDATE webhook_queue SET failures = failures + 1, due_at = ? {row}", failed)

        await self._database.run(update, durable=False)

    async def pending(self) -> int:
        """Up to MOST_COUNTED."""

        def count(db: Connection) -> int:
            queued = "SELECT count(*) FROM (SELECT 1 FROM webhook_queue WHERE webhook_id = ? LIMIT ?)"
            found: int = db.execute(queued, (self._webhook.id, MOST_COUNTED)).fetchone()[0]
            return found + len(_past_cursor(db, self._webhook, MOST_COUNTED - found))

        return await self._database.run(count, durable=False)
