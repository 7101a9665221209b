"""What this node has made for each key, in a table of the agent's database. This is a stored format."""

import time
from sqlite3 import Connection
from typing import Any, Literal

from agentenv_host.plugin.errors import CapacityError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.idempotency import Database, Write
from agentenv_host.plugin.stored import Stored
from agentenv_plugins.idempotency.settings import IdempotencySettings

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS idempotency_keys (key TEXT UNIQUE NOT NULL, at REAL NOT NULL, receipt TEXT NOT NULL)",
    "CREATE INDEX IF NOT EXISTS idempotency_keys_by_age ON idempotency_keys (at)",
)
_UPSERT = "INSERT INTO idempotency_keys VALUES (?1, ?2, ?3) ON CONFLICT (key) DO UPDATE SET at = ?2, receipt = ?3"
# Rows are added at one end and expire at the other, so this is near their count without a scan.
_COUNT = "SELECT (SELECT max(rowid) FROM idempotency_keys) - (SELECT min(rowid) FROM idempotency_keys) + 1"


class StoredReply(Stored):
    status: int
    body: Any
    """Without its tokens."""


class Receipt(Stored):
    format: Literal[1] = 1
    request: str
    """Its digest."""
    sandbox_ids: tuple[str, ...] = ()
    snapshots: tuple[str, ...] = ()
    reply: StoredReply | None = None
    """Stored before it is sent. So without one, no client has been told of what was made."""
    node: str | None = None
    """In a cluster's claim: the node that is serving the request."""


class ReceiptTable:
    def __init__(self, host: Host, database: Database) -> None:
        self._host = host
        self._database = database

    async def find(self, key: str) -> Receipt | None:
        """It also deletes those that have expired."""
        oldest = time.time() - self._host.settings(IdempotencySettings).kept_s

        def select(db: Connection) -> Receipt | None:
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("DELETE FROM idempotency_keys WHERE at < ?", (oldest,))
            row = db.execute("SELECT receipt FROM idempotency_keys WHERE key = ?", (key,)).fetchone()
            return Receipt.model_validate_json(row[0]) if row else None

        return await self._database.run(select, durable=False)

    async def check_room(self) -> None:
        """Forgetting a key early would let its retry make a second sandbox."""
        most = self._host.settings(IdempotencySettings).max_keys
        if await self._database.run(lambda db: db.execute(_COUNT).fetchone()[0] or 0, durable=False) >= most:
            hint = "wait until some expire, raise idempotency.max_keys or lower idempotency.kept_s"
            raise CapacityError(f"this host already keeps {most} idempotency keys", hint=hint)

    def write(self, key: str, receipt: Receipt) -> Write:
        row = key, time.time(), receipt.model_dump_json()
        return lambda db: db.execute(_UPSERT, row).close()

    async def save(self, key: str, receipt: Receipt) -> None:
        """A power cut ends new sandboxes too, so only a snapshot's receipt must be flushed."""
        await self._database.run(self.write(key, receipt), durable=not receipt.sandbox_ids)

    async def delete(self, key: str) -> None:
        statement = "DELETE FROM idempotency_keys WHERE key = ?"
        await self._database.run(lambda db: db.execute(statement, (key,)).close(), durable=False)
