"""The SQLite database. One thread does all its work, so the event loop never waits for a disk."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from agentenv_host.plugin.errors import FULL_DISK_HINT, HostError, host_failure

ResultT = TypeVar("ResultT")

MIGRATIONS = (
    """
    CREATE TABLE snapshots (
        id TEXT PRIMARY KEY,
        manifest TEXT NOT NULL,
        depth INTEGER NOT NULL,  -- its longest chain, for compaction to find
        vmm_state BLOB
    );
    CREATE INDEX snapshots_by_depth ON snapshots (depth);
    CREATE TABLE snapshot_layers (
        snapshot_id TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        layer_id TEXT NOT NULL,
        stored_bytes INTEGER NOT NULL,
        remote INTEGER NOT NULL,
        PRIMARY KEY (snapshot_id, layer_id)
    ) WITHOUT ROWID;
    CREATE INDEX snapshots_by_layer ON snapshot_layers (layer_id);

    CREATE TABLE cached_snapshots (
        key TEXT PRIMARY KEY,
        snapshot_id TEXT NOT NULL REFERENCES snapshots,
        image_id TEXT REFERENCES snapshots ON DELETE CASCADE,  -- what it is of no use without
        used_at REAL NOT NULL
    );
    CREATE INDEX cache_by_snapshot ON cached_snapshots (snapshot_id);
    CREATE INDEX cache_by_image ON cached_snapshots (image_id);
    -- Finds a layer by what it was made from, and does not keep it alive.
    CREATE TABLE known_layers (
        key TEXT PRIMARY KEY,
        layer_id TEXT NOT NULL,
        stored_bytes INTEGER NOT NULL,
        remote INTEGER NOT NULL
    );
    CREATE INDEX known_layers_by_id ON known_layers (layer_id);
    -- What a snapshot that is whole in the snapshot store consists of there.
    CREATE TABLE stored_objects (
        snapshot_id TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        key TEXT NOT NULL,
        PRIMARY KEY (snapshot_id, key)
    ) WITHOUT ROWID;
    CREATE INDEX stored_objects_by_key ON stored_objects (key);
    -- The pins that this node may have put on objects there.
    CREATE TABLE pins (name TEXT PRIMARY KEY, key TEXT NOT NULL, doomed INTEGER NOT NULL) WITHOUT ROWID;
    CREATE INDEX pins_by_key ON pins (key);

    CREATE TABLE templates (
        name TEXT NOT NULL,
        tag TEXT NOT NULL,
        snapshot_id TEXT REFERENCES snapshots,
        source TEXT,  -- or else the image or stored snapshot to fetch, whose snapshot is only cached
        sandbox_id TEXT,
        recipe TEXT,
        build_id TEXT NOT NULL,
        created_at REAL NOT NULL,
        image TEXT,  -- the name that `source` was pulled by
        PRIMARY KEY (name, tag),
        CHECK ((snapshot_id IS NULL) != (source IS NULL))
    );
    CREATE INDEX templates_by_snapshot ON templates (snapshot_id);
    CREATE INDEX templates_by_build ON templates (build_id);
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL,
        created_at REAL NOT NULL,
        snapshot_id TEXT,  -- what it made, which may be gone
        report TEXT NOT NULL
    );
    CREATE INDEX jobs_by_template ON jobs (template, created_at);
    CREATE INDEX jobs_by_age ON jobs (created_at);
    CREATE TABLE guest (digest TEXT NOT NULL, tools_layer_id TEXT NOT NULL, tools_bytes INTEGER NOT NULL);

    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        record TEXT NOT NULL,
        -- copied out of the record, to be indexed
        started_at REAL NOT NULL,
        snapshot_id TEXT NOT NULL REFERENCES snapshots,
        memory_snapshot_id TEXT REFERENCES snapshots
    );
    CREATE INDEX sandboxes_by_start ON sandboxes (started_at, id);
    CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot_id);
    CREATE INDEX sandboxes_by_memory_snapshot ON sandboxes (memory_snapshot_id);
    -- All that a list can be filtered by, in the list's order.
    CREATE TABLE sandbox_labels (
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        started_at REAL NOT NULL,
        id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
        PRIMARY KEY (name, value, started_at, id)
    ) WITHOUT ROWID;
    CREATE INDEX labels_by_sandbox ON sandbox_labels (id);
    CREATE TABLE endings (id TEXT PRIMARY KEY, ended_at REAL NOT NULL, obituary TEXT NOT NULL);
    CREATE INDEX endings_by_age ON endings (ended_at, id);
    CREATE TABLE slots (number INTEGER PRIMARY KEY, sandbox_id TEXT NOT NULL, platform TEXT NOT NULL);
    """,
)
"""Script N takes the schema from version N to N + 1. Add to the end; never edit one that was released."""

_LOG_RESERVE_BYTES = 16 << 20


class Database:
    def __init__(self, connection: sqlite3.Connection, thread: ThreadPoolExecutor) -> None:
        self._connection = connection
        self._thread = thread

    async def run(self, work: Callable[[sqlite3.Connection], ResultT], *, durable: bool = True) -> ResultT:
        """Do `work` as one transaction, in the order of the calls.

        One that is not `durable` outlasts the agent, but not always the host. That is enough for facts about
        running VMs, and a later durable transaction makes all earlier ones durable.
        """
        return await asyncio.wrap_future(self._thread.submit(self._transact, work, durable))

    def _transact(self, work: Callable[[sqlite3.Connection], ResultT], durable: bool) -> ResultT:
        try:
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._connection:
                self._connection.execute("BEGIN")
                return work(self._connection)
        except sqlite3.OperationalError as error:
            hint = FULL_DISK_HINT if error.sqlite_errorcode == sqlite3.SQLITE_FULL else None
            raise HostError(f"the database failed: {error}", hint=hint) from error


@asynccontextmanager
async def open_database(home: Path) -> AsyncIterator[Database]:
    with ThreadPoolExecutor(1, "database") as thread:
        connection = await asyncio.wrap_future(thread.submit(_connect, home / "state.db"))
        try:
            yield Database(connection, thread)
        finally:
            thread.submit(connection.close)


def _connect(path: Path) -> sqlite3.Connection:
    with host_failure(f"open {path}"):
        path.touch(mode=0o600)  # it holds tokens, and SQLite gives its log the same mode
    try:
        connection = sqlite3.connect(path, isolation_level=None)
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            connection.close()
            raise HostError(f"{path} was written by a newer agent", hint="upgrade agentenv-host")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
    except sqlite3.Error as error:
        raise HostError(f"cannot open {path}: {error}") from error
    # With room set aside for its log, sandboxes and snapshots can still be deleted once the disk is full.
    with suppress(OSError), open(f"{path}-wal", "r+b") as log:
        os.posix_fallocate(log.fileno(), 0, _LOG_RESERVE_BYTES)
    return connection
