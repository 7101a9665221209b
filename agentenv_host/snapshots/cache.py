"""Evicts, least recently used first, what can be made again: pulled images, build steps and templates' memory.

Layers count once however many share them, and not at all while a template or a paused sandbox needs them.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from sqlite3 import Connection

from agentenv_host.state.database import Database

FETCHED_SHARE = 0.25
"""Of the limit, left for the data of remote layers whenever there are any."""

# Both start from the cache's layers and stop at a layer's first other user, however many sandboxes there are.
_COUNTED = """
    FROM cached_snapshots CROSS JOIN snapshot_layers AS cached USING (snapshot_id)
    WHERE layer_id NOT IN (SELECT tools_layer_id FROM guest) AND NOT EXISTS (
        SELECT 1 FROM snapshot_layers AS other WHERE layer_id = cached.layer_id AND (
            EXISTS (SELECT 1 FROM templates WHERE snapshot_id = other.snapshot_id) OR EXISTS (
                SELECT 1 FROM sandboxes
                WHERE snapshot_id = other.snapshot_id AND (record ->> 'paused' OR record ->> 'hibernated')
            )
        )
    )
"""
_IN_USE = """
    SELECT layer_id FROM cached_snapshots CROSS JOIN snapshot_layers AS cached USING (snapshot_id) WHERE EXISTS (
        SELECT 1 FROM snapshot_layers AS other WHERE layer_id = cached.layer_id AND EXISTS (
            SELECT 1 FROM sandboxes WHERE snapshot_id = other.snapshot_id OR memory_snapshot_id = other.snapshot_id
        )
    )
    UNION SELECT id FROM leases
"""


class Cache:
    def __init__(self, database: Database, limit_bytes: int) -> None:
        self._database = database
        self._limit_bytes = limit_bytes

    async def trim(self, limit_bytes: int | None = None) -> int:
        """Evict what does not fit. Returns the bytes that are left for the data of remote layers."""
        limit = self._limit_bytes if limit_bytes is None else limit_bytes

        def evict(db: Connection) -> int:
            any_remote = db.execute("SELECT 1 FROM known_layers WHERE remote").fetchone()
            floor = int(limit * FETCHED_SHARE) if any_remote else 0
            if (used := _used_bytes(db)) > limit - floor:
                entries, sizes = defaultdict[str, set[str]](set), {}
                # An image is used whenever its memory is, and goes after it.
                query = f"SELECT key, layer_id, stored_bytes {_COUNTED} ORDER BY used_at, image_id IS NULL"
                for key, layer_id, stored_bytes in db.execute(query):
                    entries[key].add(layer_id)
                    sizes[layer_id] = stored_bytes
                in_use = {layer_id for (layer_id,) in db.execute(_IN_USE)}
                keys = choose_evictions(list(entries.items()), sizes, in_use, limit - floor)
                db.executemany("DELETE FROM cached_snapshots WHERE key = ?", [(key,) for key in keys])
                used = _used_bytes(db)
            return max(limit - used, floor)

        return await self._database.run(evict, durable=False)

    async def prune(self) -> None:
        """Evict all but what templates start from."""
        statement = """
            DELETE FROM cached_snapshots
            WHERE image_id IS NULL AND key NOT GLOB 'guest *'
                AND key NOT IN (SELECT source FROM templates WHERE source IS NOT NULL)
        """
        await self._database.run(lambda db: db.execute(statement).close())


def choose_evictions(
    entries: Sequence[tuple[str, Set[str]]], sizes: Mapping[str, int], in_use: Set[str], limit_bytes: int
) -> list[str]:
    """`entries` are keys and their layers, least recently used first. One that is wholly in use stays."""
    users = Counter(layer for _, layers in entries for layer in layers)
    used, evicted = sum(sizes[layer] for layer in users), []
    for key, layers in entries:
        if used > limit_bytes and not layers <= in_use:
            evicted.append(key)
            users.subtract(layers)
            used -= sum(sizes[layer] for layer in layers if not users[layer])
    return evicted


def _used_bytes(db: Connection) -> int:
    query = f"SELECT total(stored_bytes) FROM (SELECT DISTINCT layer_id, stored_bytes {_COUNTED})"
    return int(db.execute(query).fetchone()[0])
