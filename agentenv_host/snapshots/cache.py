"""Evicts, least recently used first, what can be made again: pulled images, build steps and templates' memory.

Layers count once however many share them, and not at all while a template or a paused sandbox needs them.
"""

from sqlite3 import Connection

from agentenv_host.state.database import Database

FETCHED_SHARE = 0.25
"""Of the limit, left for the data of remote layers whenever there are any."""
STEP_SIZE = 100
"""The entries, snapshots or layers of one transaction, so that other work gets its turn."""
SAVE_USES = (
    """UPDATE cached_snapshots SET used_at = max(used_at, (SELECT at FROM uses WHERE id = snapshot_id))
    WHERE snapshot_id IN (SELECT id FROM uses)""",
    "DELETE FROM uses",
)

_IN_USE = """
    SELECT layer_id FROM sandboxes CROSS JOIN snapshot_layers AS used
    ON used.snapshot_id IN (sandboxes.snapshot_id, memory_snapshot_id) WHERE stopped = 0 UNION SELECT id FROM leases
"""
_OLDEST = f"""
    SELECT key, (
        SELECT min(id IN ({_IN_USE})) FROM snapshot_layers CROSS JOIN counted_layers ON id = layer_id
        WHERE snapshot_id = entry.snapshot_id
    ) AS in_use FROM cached_snapshots AS entry
    WHERE spared = 0 AND in_use IS NOT TRUE ORDER BY used_at, image_id IS NULL LIMIT ?
"""
"""An image is used whenever its memory is, and goes after it. `in_use` is NULL if none of an entry's layers count."""
_UNSPARE = """
    UPDATE cached_snapshots SET spared = 0 WHERE snapshot_id IN
    (SELECT snapshot_id FROM counted_layers CROSS JOIN snapshot_layers USING (claim) WHERE layer_id = id AND claim = 2)
"""


class Cache:
    def __init__(self, database: Database, limit_bytes: int) -> None:
        self._database = database
        self._limit_bytes = limit_bytes

    async def trim(self, limit_bytes: int | None = None) -> int:
        """Evict what does not fit. Returns the bytes that are left for the data of remote layers."""
        limit = self._limit_bytes if limit_bytes is None else limit_bytes
        query = "SELECT 1 FROM known_layers WHERE remote"
        floor = int(limit * FETCHED_SHARE) if await self._database.run(lambda db: db.execute(query).fetchone()) else 0
        while (used := await self._database.run(_used_bytes)) > limit - floor:
            if not await self._database.run(lambda db: _evict_some(db, limit - floor), durable=False):
                break
        return max(limit - used, floor)

    async def prune(self) -> None:
        """Evict all but what templates start from."""
        statement = """
            DELETE FROM cached_snapshots WHERE image_id IS NULL
            AND key NOT GLOB 'guest *' AND NOT EXISTS (SELECT 1 FROM templates WHERE source = key)
        """
        await self._database.run(lambda db: db.execute(statement).close())


def _evict_some(db: Connection, limit_bytes: int) -> bool:
    """False if all is in use. An entry that would free nothing is spared, and not looked at again until it would."""
    for statement in (*SAVE_USES, _UNSPARE):
        db.execute(statement)
    entries = db.execute(_OLDEST, (STEP_SIZE,)).fetchall()
    for key, in_use in entries:
        if in_use is None:
            db.execute("UPDATE cached_snapshots SET spared = 1 WHERE key = ?", (key,))
        elif _used_bytes(db) > limit_bytes:
            db.execute("DELETE FROM cached_snapshots WHERE key = ?", (key,))
    return bool(entries)


def _used_bytes(db: Connection) -> int:
    return int(db.execute("SELECT bytes FROM cache").fetchone()[0])
