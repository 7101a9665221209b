"""The snapshots that plugins keep alive. `KeptSnapshots` documents the methods."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import Database


@dataclass(frozen=True)
class KeptTable:
    _database: Database
    _catalog: Catalog
    _take_if_stored: Callable[[str, Lease], Awaitable[Snapshot | None]] | None

    async def put(self, key: str, snapshot: Snapshot, team: str) -> None:
        await self._change("REPLACE INTO kept_snapshots VALUES (?, ?, ?)", key, snapshot.id, team)

    async def get(self, key: str, lease: Lease) -> Snapshot | None:
        query = "SELECT snapshot_id FROM kept_snapshots WHERE key = ?"
        row = await self._database.run(lambda db: db.execute(query, (key,)).fetchone(), durable=False)
        with suppress(NotFoundError):  # the key has been deleted since
            return await lease.get(row[0]) if row else None
        return None

    async def delete(self, key: str) -> None:
        await self._change("DELETE FROM kept_snapshots WHERE key = ?", key)

    async def keys(self, prefix: str) -> list[str]:
        query = "SELECT key FROM kept_snapshots WHERE key >= ?1 AND key < ?1 || char(1114111)"
        return await self._database.run(lambda db: [key for (key,) in db.execute(query, (prefix,))], durable=False)

    async def is_unsent(self, key: str) -> bool:
        query = "SELECT 1 FROM kept_snapshots JOIN unsent_snapshots ON id = snapshot_id WHERE key = ?"
        return bool(await self._database.run(lambda db: db.execute(query, (key,)).fetchone(), durable=False))

    async def fetch(self, snapshot_id: str, lease: Lease) -> Snapshot | None:
        return await self._take_if_stored(snapshot_id, lease) if self._take_if_stored else None

    async def _change(self, statement: str, *values: str) -> None:
        await self._database.run(lambda db: db.execute(statement, values).close())
        self._catalog.changed.set()
