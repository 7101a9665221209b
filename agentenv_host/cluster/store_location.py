"""Notes which snapshot store a home uses, since what it knows to be stored holds only for that one."""

from pathlib import Path
from sqlite3 import Connection

from agentenv_host.cluster.layout import LAYERS
from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.files import write_whole
from agentenv_host.state.database import Database


async def use_store(location: str, home: Path, database: Database) -> None:
    """In another store than the last, all is sent afresh. What the old one holds is left there."""

    def forget(db: Connection) -> None:
        if db.execute(f"SELECT 1 FROM known_layers WHERE remote AND key GLOB '{LAYERS}/*'").fetchone():
            raise ConflictError(
                f"this host has layers whose data is only in {before}, and its snapshot store is now {location}",
                hint="go back to that one, delete the sandboxes that came from other nodes, and run agentenv gc --all",
            )
        db.execute("UPDATE sandboxes SET record = json_set(record, '$.released', json('false'))")
        db.execute(f"DELETE FROM known_layers WHERE key GLOB '{LAYERS}/*'")
        for table in ("stored_objects", "pins"):
            db.execute(f"DELETE FROM {table}")

    note = home / "store"
    if (before := note.read_text().strip() if note.exists() else None) != location:
        if before:
            await database.run(forget)
        write_whole(note, f"{location}\n")
