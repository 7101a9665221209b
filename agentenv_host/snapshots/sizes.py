"""How much of the disk a snapshot or a sandbox holds, and how much its deletion would free.

No query walks the templates. Lazy layers count as nothing, since their data is in the cache of chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from pydantic import ValidationError

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.storage import Layers
from agentenv_host.state.database import Database

_FREED = """
    WITH doomed AS ({snapshots})
    SELECT coalesce(sum(stored_bytes), 0) FROM (
        SELECT DISTINCT layer_id, stored_bytes FROM snapshot_layers WHERE snapshot_id IN doomed AND NOT remote
    ) AS held WHERE layer_id NOT IN (SELECT tools_layer_id FROM guest) AND NOT EXISTS (
        SELECT 1 FROM snapshot_layers WHERE layer_id = held.layer_id AND +snapshot_id NOT IN doomed
        AND NOT EXISTS (SELECT 1 FROM unreferenced_snapshots WHERE id = snapshot_id)
    )
"""
_FREED_BY_ONE = _FREED.format(
    snapshots="""
    SELECT id FROM snapshots WHERE id IN (:disk, :memory)
    AND NOT EXISTS (SELECT 1 FROM templates WHERE snapshot_id = snapshots.id AND name || ':' || tag != :owner)
    AND NOT EXISTS (SELECT 1 FROM cached_snapshots WHERE snapshot_id = snapshots.id)
    AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshot_id = snapshots.id AND id != :owner)
    AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE memory_snapshot_id = snapshots.id AND id != :owner)
    """
)
_FREED_BY_ALL_SNAPSHOTS = _FREED.format(
    snapshots="""
    SELECT snapshot_id FROM templates AS named WHERE (sandbox_id IS NOT NULL) = 1 AND snapshot_id IS NOT NULL
    AND NOT EXISTS (SELECT 1 FROM templates WHERE snapshot_id = named.snapshot_id AND sandbox_id IS NULL)
    AND NOT EXISTS (SELECT 1 FROM cached_snapshots WHERE snapshot_id = named.snapshot_id)
    AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE named.snapshot_id = snapshot_id)
    AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE named.snapshot_id = memory_snapshot_id)
    """
)
_FREED_BY_EVICTION = """
    SELECT bytes - (SELECT coalesce(sum(stored_bytes), 0) FROM counted_layers WHERE id IN (
        SELECT layer_id FROM sandboxes CROSS JOIN snapshot_layers AS used
        ON used.snapshot_id IN (sandboxes.snapshot_id, memory_snapshot_id) WHERE stopped = 0
    )) FROM cache
"""
_HELD_BY_A_TEAM = """
    WITH images AS (
        SELECT snapshot_id FROM templates WHERE (public OR recipe IS NOT NULL) AND (team != ?1 OR recipe IS NOT NULL)
        AND snapshot_id IS NOT NULL
        UNION SELECT cached.snapshot_id FROM templates CROSS JOIN cached_snapshots AS cached ON key = source
        WHERE team = ?1 AND image IS NOT NULL
        UNION SELECT cached.snapshot_id FROM templates CROSS JOIN cached_snapshots AS cached ON key = source
        WHERE (public OR recipe IS NOT NULL) AND team != ?1
    ), shared AS (
        SELECT * FROM images UNION SELECT snapshot_id FROM cached_snapshots WHERE image_id IN images
        UNION SELECT snapshot_id FROM cached_snapshots WHERE key GLOB 'guest *'
    ), own AS (
        SELECT snapshot_id FROM templates WHERE team = ?1 AND recipe IS NULL
        UNION SELECT snapshot_id FROM kept_snapshots WHERE team = ?1
        UNION SELECT snapshot_id FROM sandboxes WHERE {is_the_teams} AND record ->> 'paused'
    )
    SELECT coalesce(sum(stored_bytes), 0) FROM (
        SELECT DISTINCT layer_id, stored_bytes FROM snapshot_layers WHERE snapshot_id IN own AND NOT remote
    ) WHERE layer_id NOT IN (SELECT layer_id FROM snapshot_layers WHERE snapshot_id IN shared)
"""
STEP_SIZE = 100
"""The holders of one transaction, so that other work gets its turn."""


@dataclass(frozen=True)
class Holder:
    name: str
    """A snapshot's NAME:TAG, or a sandbox's id."""
    snapshot_id: str | None
    memory_snapshot_id: str | None = None


@dataclass(frozen=True)
class Holding:
    """A size is None if it is not known, as of a snapshot that is not on this host."""

    disk_bytes: int | None = None
    """What has been written to its disks since their images. Its relatives may share some of that."""
    memory_bytes: int | None = None
    """Of its memory image, which they may share too."""
    freeable_bytes: int | None = None
    """What nothing else needs."""


class Sizes:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def of(self, holders: Sequence[Holder]) -> list[Holding]:
        if not holders:
            return []
        first = await self._database.run(lambda db: [_holding(db, each) for each in holders[:STEP_SIZE]], durable=False)
        return first + await self.of(holders[STEP_SIZE:])

    async def of_team(self, team: str) -> int:
        """Each layer counts once. Those of pulled images, public templates and their captures do not."""
        labelled = "(SELECT id FROM sandbox_labels WHERE name = 'team'"
        is_the_teams = f"id NOT IN {labelled})" if team == DEFAULT_TEAM else f"id IN {labelled} AND value = ?1)"
        query = _HELD_BY_A_TEAM.format(is_the_teams=is_the_teams)
        return await self._database.run(lambda db: int(db.execute(query, (team,)).fetchone()[0]), durable=False)

    async def freeable(self) -> dict[str, int]:
        """By emptying the cache, and by deleting every snapshot."""
        queries = {"cache": _FREED_BY_EVICTION, "snapshots": _FREED_BY_ALL_SNAPSHOTS}
        return await self._database.run(
            lambda db: {owner: db.execute(query).fetchone()[0] for owner, query in queries.items()}, durable=False
        )


def _holding(db: Connection, holder: Holder) -> Holding:
    names = {"owner": holder.name, "disk": holder.snapshot_id, "memory": holder.memory_snapshot_id}
    if not (row := db.execute("SELECT CAST(manifest AS BLOB) FROM snapshots WHERE id = :disk", names).fetchone()):
        return Holding()
    (freeable_bytes,) = db.execute(_FREED_BY_ONE, names).fetchone()
    try:
        manifest = Manifest.model_validate_json(row[0])
    except ValidationError:  # a damaged snapshot must be listed, for someone to delete it
        return Holding(freeable_bytes=freeable_bytes)
    changes = sum((drive.changes for drive in manifest.drives), manifest.changes)
    return Holding(_bytes(changes), _bytes(manifest.memory_layers), freeable_bytes)


def _bytes(layers: Layers) -> int:
    return sum(layer.stored_bytes for layer in layers if not layer.remote)
