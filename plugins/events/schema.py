"""The plugin's tables in the agent's database. This is a stored format."""

from sqlite3 import Connection

_STATEMENTS = """
    CREATE TABLE IF NOT EXISTS events (
        position INTEGER PRIMARY KEY,  -- microseconds of Unix time, raised where needed to follow the order of commits
        team TEXT NOT NULL,
        type TEXT NOT NULL,
        sandbox_id TEXT NOT NULL,
        body BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS events_by_type ON events (team, type);
    CREATE INDEX IF NOT EXISTS events_by_sandbox ON events (sandbox_id, type);
    CREATE TABLE IF NOT EXISTS event_bytes (team TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;

    CREATE TABLE IF NOT EXISTS webhooks (
        id TEXT PRIMARY KEY,
        team TEXT NOT NULL,
        record TEXT NOT NULL,
        is_copy INTEGER NOT NULL,  -- of one in the cluster's store
        cursor INTEGER  -- the position up to which events have been queued for it. NULL while it is disabled
    );
    CREATE TABLE IF NOT EXISTS webhook_queue (
        position INTEGER NOT NULL REFERENCES events ON DELETE CASCADE,
        webhook_id TEXT NOT NULL REFERENCES webhooks ON DELETE CASCADE,
        failures INTEGER NOT NULL DEFAULT 0,
        due_at REAL NOT NULL DEFAULT 0,
        PRIMARY KEY (position, webhook_id)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS webhook_queue_by_time ON webhook_queue (webhook_id, due_at)
"""


def create_tables(db: Connection) -> None:
    for statement in _STATEMENTS.split(";"):
        db.execute(statement)


def position_at(unix_time: float) -> int:
    return int(unix_time * 1e6)


def placeholders(values: tuple[object, ...]) -> str:
    return ", ".join("?" * len(values))
