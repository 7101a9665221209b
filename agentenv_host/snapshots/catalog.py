"""The snapshots on this host, and what keeps each alive.

A snapshot lives while a template, a sandbox, the cache or a lease refers to it, and a layer while a snapshot or a
lease does. Leases cover work in flight. They are taken in the database's thread, with the read that they protect, and
kept in memory, where queries see them as the view `leases`.
"""

import asyncio
import functools
import json
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import astuple
from sqlite3 import Connection

from pydantic import ValidationError
from zlib_ng.zlib_ng import crc32

from agentenv_host.plugin.errors import DamagedError, NotFoundError
from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.snapshots import Lease, Lookup, Snapshot
from agentenv_host.plugin.storage import Layer, Layers
from agentenv_host.snapshots import compaction
from agentenv_host.snapshots.cache import SAVE_USES
from agentenv_host.state.database import Database
from agentenv_host.state.ids import new_id

log = logging.getLogger(__name__)

RELEASE_DELAY_S = 5
"""What a VM or a reader lets go of is seldom garbage, so the collector looks no sooner than this."""

# A use costs no commit of its own: it is saved with the next sandbox, or before an eviction.
_IN_MEMORY = f"""
    CREATE TEMP VIEW leases AS SELECT value AS id FROM json_each(leased());
    CREATE TEMP TABLE uses (id TEXT PRIMARY KEY, at REAL);
    CREATE TEMP TRIGGER save_uses AFTER INSERT ON sandboxes BEGIN {"; ".join(SAVE_USES)}; END
"""
_MANIFEST = "SELECT id, CAST(manifest AS BLOB), manifest_crc32 FROM snapshots"
_parse_manifest = functools.lru_cache(256)(Manifest.model_validate_json)


class _Lease(Lease):
    def __init__(self, catalog: "Catalog", database: Database) -> None:
        self._catalog = catalog
        self._database = database
        self.held: set[str] = set()
        self.may_have_written = False

    async def get(self, snapshot_id: str) -> Snapshot:
        return await self._database.run(lambda db: self._get(db, snapshot_id), durable=False)

    async def new_layer_id(self) -> str:
        await self.keep([layer_id := str(uuid.uuid4())])
        return layer_id

    async def cached(self, key: str) -> Snapshot | None:
        def find(db: Connection) -> Snapshot | None:
            row = db.execute("SELECT snapshot_id, image_id FROM cached_snapshots WHERE key = ?", (key,)).fetchone()
            if row is None:
                return None
            db.execute("REPLACE INTO uses VALUES (?2, ?1), (coalesce(?3, ?2), ?1)", (time.time(), *row))
            try:
                return self._get(db, row[0])
            except DamagedError as error:
                log.error("%s, so it leaves the cache", error.message)
                db.execute("DELETE FROM cached_snapshots WHERE key = ?", (key,))
                self.may_have_written = True
                return None

        return await self._database.run(find, durable=False)

    async def cache(self, key: str, snapshot: Snapshot, *, of_image: Snapshot | None = None) -> None:
        def insert(db: Connection) -> None:
            row = key, snapshot.id, of_image and of_image.id, (now := time.time())
            db.execute("REPLACE INTO cached_snapshots VALUES (?, ?, ?, ?, 0)", row)
            db.execute("UPDATE cached_snapshots SET used_at = ? WHERE snapshot_id = ?", (now, row[2]))

        self.may_have_written = True
        await self._database.run(insert)

    async def known_layer(self, key: str) -> Layer | None:
        def find(db: Connection) -> Layer | None:
            query = "SELECT layer_id, stored_bytes, remote FROM known_layers WHERE key = ?"
            if (row := db.execute(query, (key,)).fetchone()) is None:
                return None
            self._keep([row[0]])
            return Layer(row[0], row[1], bool(row[2]))

        return await self._database.run(find)

    async def remember_layer(self, key: str, layer: Layer) -> None:
        def insert(db: Connection) -> None:
            db.execute("REPLACE INTO known_layers VALUES (?, ?, ?, ?)", (key, *astuple(layer)))
            self._keep([layer.id])

        await self._database.run(insert, durable=False)

    async def keep(self, ids: Iterable[str]) -> None:
        await self._database.run(lambda _: self._keep(ids), durable=False)

    async def add(self, build: Callable[[Lookup], Manifest], vmm_state: bytes | None = None) -> Snapshot:
        def insert(db: Connection) -> Snapshot:
            snapshot_id = new_id()
            manifest = build(lambda parent_id: _manifest_of(db, parent_id))
            row = snapshot_id, vmm_state, crc32(vmm_state or b"")
            db.execute("INSERT INTO snapshots VALUES (?, '', 0, ?, NULL, ?)", row)
            _set_manifest(db, snapshot_id, manifest)
            self._keep([snapshot_id, *manifest.layer_ids()])
            return Snapshot(snapshot_id, manifest, vmm_state)

        snapshot = await self._database.run(insert, durable=False)
        if snapshot.manifest.layer_ids() & self._catalog.last_garbage:
            # A failed capture's layer has come back. Storage spares it only as long as its slot has it.
            async with self._catalog.freeing:
                pass
        return snapshot

    def _get(self, db: Connection, snapshot_id: str) -> Snapshot:
        manifest = _manifest_of(db, snapshot_id)
        query = "SELECT CAST(vmm_state AS BLOB), state_crc32 FROM snapshots WHERE id = ?"
        state, checksum = db.execute(query, (snapshot_id,)).fetchone()
        if checksum not in (None, crc32(state or b"")):
            raise _damaged("VMM state", snapshot_id)
        self.held |= {snapshot_id, *manifest.layer_ids()}
        return Snapshot(snapshot_id, manifest, state)

    def _keep(self, ids: Iterable[str]) -> None:
        self.held.update(ids)
        self.may_have_written = True


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._leases: set[_Lease] = set()
        self._release_is_noted = False
        self.changed = asyncio.Event()
        """Set whenever something may have become collectable or too deep."""
        self.freeing = asyncio.Lock()
        """Held from a call of `unreferenced` until storage has deleted what that found, which is `last_garbage`."""
        self.last_garbage: set[str] = set()
        self.unsaved: dict[str, set[str]] = {}
        """By dead sandbox, the layers that its volumes have yet to take. It may have more, which only storage knows."""

    async def start(self) -> None:
        def prepare(db: Connection) -> None:
            db.create_function("leased", 0, lambda: json.dumps([id for each in list(self._leases) for id in each.held]))
            db.executescript(_IN_MEMORY)

        await self._database.run(prepare)

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[Lease]:
        self._leases.add(lease := _Lease(self, self._database))
        try:
            yield lease
        except BaseException:
            lease.may_have_written = True
            raise
        finally:
            self._leases.remove(lease)
            (self.changed.set if lease.may_have_written else self.note_release)()

    def note_release(self) -> None:
        """Sets `changed` within RELEASE_DELAY_S."""

        def wake() -> None:
            self._release_is_noted = False
            self.changed.set()

        if not self._release_is_noted:
            self._release_is_noted = True
            asyncio.get_running_loop().call_later(RELEASE_DELAY_S, wake)

    async def peek(self, snapshot_id: str | None, key: str | None = None) -> Manifest | None:
        """By id or by its key in the cache, for looking at. None if it is damaged. To use its layers, take a lease."""
        query = f"{_MANIFEST} WHERE id IN (?, (SELECT snapshot_id FROM cached_snapshots WHERE key = ?))"
        row = await self._database.run(lambda db: db.execute(query, (snapshot_id, key)).fetchone())
        try:
            return row and _checked_manifest(*row)
        except DamagedError as error:
            log.error("%s", error)
            return None

    async def is_templates_capture(self, snapshot_id: str) -> bool:
        """The host makes those itself, of a guest that has just answered. No workload has run in them."""
        query = "SELECT 1 FROM cached_snapshots WHERE snapshot_id = ? AND key GLOB 'memory *'"
        return bool(await self._database.run(lambda db: db.execute(query, (snapshot_id,)).fetchone(), durable=False))

    async def bytes_by_owner(self) -> dict[str, int]:
        """Each layer counts once, for the first kind of owner that needs it."""

        def count(db: Connection) -> dict[str, int]:
            totals, seen = {}, {layer_id for (layer_id,) in db.execute("SELECT tools_layer_id FROM guest")}
            for owner, snapshots in _OWNERS.items():
                query = f"SELECT layer_id, stored_bytes FROM snapshot_layers WHERE snapshot_id IN ({snapshots})"
                sizes = dict(db.execute(f"{query} AND NOT remote"))
                totals[owner] = sum(sizes[layer_id] for layer_id in sizes.keys() - seen)
                seen |= sizes.keys()
            return totals

        return await self._database.run(count)

    async def drop_unreferenced(self, *, after: str = "", limit: int = -1) -> str:
        """Drops `limit` snapshots, in the order of their ids. Returns the `after` of the next call, or nothing.

        Durably, because their layers are deleted next. Dropping an image lets go of its memory, which goes too.
        """
        query = "SELECT id FROM unreferenced_snapshots WHERE id > ? EXCEPT SELECT id FROM leases ORDER BY id LIMIT ?"

        def drop(db: Connection) -> str:
            while batch := db.execute(query, (after, limit)).fetchall():
                db.executemany("DELETE FROM snapshots WHERE id = ?", batch)
                if len(batch) == limit:
                    return str(batch[-1][0])
            return ""

        return await self._database.run(drop)

    async def has_more_than(self, snapshot_count: int) -> bool:
        query = "SELECT 1 FROM snapshots LIMIT 1 OFFSET ?"
        return bool(await self._database.run(lambda db: db.execute(query, (snapshot_count,)).fetchone()))

    async def loose_layers(self) -> list[str]:
        """Those that have left their last snapshot, or are known and have not joined one."""
        return await self._database.run(lambda db: [each for (each,) in db.execute("SELECT id FROM loose_layers")])

    async def unreferenced(self, layer_ids: Sequence[str]) -> set[str]:
        """Those of the layers that nothing in the catalog refers to, and from now on nothing can find."""

        def forget(db: Connection) -> set[str]:
            garbage = db.execute(_UNREFERENCED_LAYERS, (json.dumps(list(layer_ids)),)).fetchall()
            db.executemany("DELETE FROM known_layers WHERE layer_id = ?", garbage)
            db.executemany("DELETE FROM loose_layers WHERE id = ?", garbage)
            self.last_garbage = {layer_id for (layer_id,) in garbage}
            return self.last_garbage

        return await self._database.run(forget)

    async def oldest_too_deep(self, but: Collection[str] = ()) -> str | None:
        query = "SELECT id FROM snapshots WHERE depth > ? ORDER BY +rowid LIMIT ?"
        rows = await self._database.run(lambda db: db.execute(query, (compaction.MAX_DEPTH, len(but) + 1)).fetchall())
        return next((snapshot_id for (snapshot_id,) in rows if snapshot_id not in but), None)

    async def substitute(self, run: Layers, merged: Layer) -> None:
        """Put a merged layer in the place of its parts, in every snapshot that has them all."""

        def rewrite(db: Connection) -> None:
            users = db.execute("SELECT snapshot_id FROM snapshot_layers WHERE layer_id = ?", (run[-1].id,))
            for (snapshot_id,) in users.fetchall():
                with suppress(DamagedError):  # that one keeps the parts
                    _set_manifest(db, snapshot_id, compaction.with_merged(_manifest_of(db, snapshot_id), run, merged))

        await self._database.run(rewrite)


_OWNERS = {
    "templates": "SELECT snapshot_id FROM templates WHERE sandbox_id IS NULL AND snapshot_id IS NOT NULL",
    "cache": "SELECT snapshot_id FROM cached_snapshots",
    "snapshots": "SELECT snapshot_id FROM templates WHERE sandbox_id IS NOT NULL AND snapshot_id IS NOT NULL",
    "volumes": "SELECT snapshot_id FROM kept_snapshots",
    "sandboxes": """
        SELECT snapshot_id FROM sandboxes
        UNION SELECT memory_snapshot_id FROM sandboxes WHERE memory_snapshot_id IS NOT NULL
    """,
}
_UNREFERENCED_LAYERS = """
    SELECT value FROM json_each(?)
    WHERE NOT EXISTS (SELECT 1 FROM snapshot_layers WHERE layer_id = value)
    AND value NOT IN (SELECT id FROM leases UNION SELECT tools_layer_id FROM guest)
"""


def _manifest_of(db: Connection, snapshot_id: str) -> Manifest:
    row = db.execute(f"{_MANIFEST} WHERE id = ?", (snapshot_id,)).fetchone()
    if row is None:
        raise NotFoundError("the snapshot has just been deleted")
    return _checked_manifest(*row)


def _checked_manifest(snapshot_id: str, stored: bytes, checksum: int | None) -> Manifest:
    if checksum in (None, crc32(stored or b"")):
        with suppress(ValidationError):
            return _parse_manifest(stored)
    raise _damaged("manifest", snapshot_id)


def _damaged(what: str, snapshot_id: str) -> DamagedError:
    hint = "agentenv verify lists what that affects"
    return DamagedError(f"the {what} of snapshot {snapshot_id} is damaged", hint=hint)


def _set_manifest(db: Connection, snapshot_id: str, manifest: Manifest) -> None:
    values = (text := manifest.model_dump_json()), crc32(text.encode()), compaction.depth(manifest), snapshot_id
    db.execute("UPDATE snapshots SET manifest = ?, manifest_crc32 = ?, depth = ? WHERE id = ?", values)
    db.execute("DELETE FROM snapshot_layers WHERE snapshot_id = ?", (snapshot_id,))
    rows = [(snapshot_id, *astuple(layer)) for layer in manifest.layers()]
    db.executemany("INSERT INTO snapshot_layers VALUES (?, ?, ?, ?, 0)", rows)
