"""Where records are kept: in the agent's database or, in a cluster, among the values that the nodes share."""

from collections.abc import Callable, Mapping
from sqlite3 import Connection
from typing import Protocol

from agentenv_host.plugin.idempotency import Database
from agentenv_host.plugin.nodes import Nodes


class Table(Protocol):
    """Text by key. None is no value."""

    async def read(self, key: str) -> str | None: ...

    async def read_all(self, prefix: str = "") -> Mapping[str, str]:
        """`prefix` is empty, or ends in a slash."""

    async def swap(self, key: str, old: str | None, new: str | None) -> bool: ...


class LocalTable:
    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._name = name

    async def read(self, key: str) -> str | None:
        return await self._database.run(lambda db: self._read(db, key), durable=False)

    async def read_all(self, prefix: str = "") -> Mapping[str, str]:
        query = f"SELECT key, record FROM {self._name} WHERE key >= ?1 AND key < ?1 || '~'"
        return await self._database.run(lambda db: dict(self._made(db).execute(query, (prefix,))), durable=False)

    async def swap(self, key: str, old: str | None, new: str | None) -> bool:
        return await self._database.run(lambda db: self._read(db, key) == old and self._write(db, key, new))

    async def write(self, key: str, new: str | None) -> None:
        await self._database.run(lambda db: self._write(db, key, new))

    def _made(self, db: Connection) -> Connection:
        db.execute(f"CREATE TABLE IF NOT EXISTS {self._name} (key TEXT PRIMARY KEY, record TEXT NOT NULL)")
        return db

    def _read(self, db: Connection, key: str) -> str | None:
        row = self._made(db).execute(f"SELECT record FROM {self._name} WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def _write(self, db: Connection, key: str, new: str | None) -> bool:
        self._made(db).execute(f"DELETE FROM {self._name} WHERE key = ?", (key,))
        if new is not None:
            db.execute(f"INSERT INTO {self._name} VALUES (?, ?)", (key, new))
        return True


class SharedTable:
    def __init__(self, nodes: Callable[[], Nodes], name: str, kept_s: int | None = None) -> None:
        self._nodes = nodes
        self._folder = f"volumes/{name}/"
        self._kept_s = kept_s

    async def read(self, key: str) -> str | None:
        return await self._nodes().read(self._folder + key)

    async def read_all(self, prefix: str = "") -> Mapping[str, str]:
        found = await self._nodes().read_all((self._folder + prefix).removesuffix("/"))
        return {name.removeprefix(self._folder): text for name, text in found.items()}

    async def swap(self, key: str, old: str | None, new: str | None) -> bool:
        return await self._nodes().swap(self._folder + key, old, new, self._kept_s)
