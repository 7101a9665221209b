"""Makes this node the keeper of templates that a removed node kept in the snapshot store."""

from collections.abc import Collection
from functools import partial
from sqlite3 import Connection

from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.plugin.errors import SourceError
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import Database

_OTHERS_TEMPLATES = """
    SELECT source, replace(ltrim(name, '~'), '~', '/') || ':' || tag FROM templates
    WHERE image IS NULL AND source IS NOT NULL
"""
_COPY_SNAPSHOT = (
    """INSERT INTO snapshots SELECT ?2, manifest, depth, vmm_state, manifest_crc32, state_crc32
    FROM snapshots WHERE id = ?1""",
    """INSERT INTO snapshot_layers SELECT ?2, layer_id, stored_bytes, remote, 0
    FROM snapshot_layers WHERE snapshot_id = ?1""",
    "INSERT INTO stored_objects SELECT ?2, key FROM stored_objects WHERE snapshot_id = ?1",
)


async def inherit_templates(
    names: Collection[str], remote: RemoteSnapshots, catalog: Catalog, database: Database
) -> list[str]:
    """Those that have these names in the store. Returns other nodes' templates that are not in the store at all."""
    templates = await database.run(lambda db: db.execute(_OTHERS_TEMPLATES).fetchall(), durable=False)
    stored = await remote.stored_names()
    for source, reference in dict(templates).items():
        if (name := source.split()[1]) in names and name in stored:
            async with catalog.lease() as lease:
                try:
                    snapshot = await remote.take_if_stored(name, lease)
                except SourceError as error:
                    raise SourceError(f"cannot take over {reference}: {error.message}", hint="delete it") from error
                if snapshot:
                    await database.run(partial(_keep, source, snapshot.id))
    return sorted(reference for source, reference in templates if source.split()[1] not in stored)


def _keep(source: str, snapshot_id: str, db: Connection) -> None:
    """A node keeps a shared template for good if it has a snapshot with the id that the template's source ends in."""
    kept_id = source.split()[2]
    if not db.execute("SELECT 1 FROM snapshots WHERE id = ?", (kept_id,)).fetchone():
        for statement in _COPY_SNAPSHOT:
            db.execute(statement, (snapshot_id, kept_id))
    db.execute("UPDATE templates SET snapshot_id = ?, source = NULL WHERE source = ?", (kept_id, source))
    db.execute("DELETE FROM cached_snapshots WHERE key = ?", (source,))
