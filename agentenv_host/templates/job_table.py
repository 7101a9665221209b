"""The stored reports of pulls, imports, pushes and builds. Only the builder provider knows what is in a report."""

from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Connection

from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.state import logs, metrics
from agentenv_host.state.database import Database

MAX_REPORTS = 2000
"""Besides those of the templates that exist."""


class JobTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Counts the block as a job in the metrics, and not as part of the request that began it."""
        with logs.about(None), metrics.operation("job"):
            yield

    async def save(self, job_id: str, template: str, created_at: float, made: Snapshot | None, report: str) -> None:
        def replace(db: Connection) -> None:
            db.execute(
                "REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", (job_id, template, created_at, made and made.id, report)
            )
            old = "SELECT id FROM unused_jobs ORDER BY created_at DESC LIMIT -1 OFFSET ?"
            db.execute(f"DELETE FROM jobs WHERE id IN ({old})", (MAX_REPORTS,))

        await self._database.run(replace, durable=False)

    async def reports(self, *, job_id: str = "", template: str = "") -> list[tuple[str, bool]]:
        """The latest by id or by template name, each with whether a template that exists was made by it."""
        column, value = ("id", job_id) if job_id else ("template", template)
        published = "EXISTS (SELECT 1 FROM templates WHERE build_id = jobs.id)"
        query = f"SELECT report, {published} FROM jobs WHERE {column} = ? ORDER BY created_at DESC LIMIT 100"
        return await self._database.run(lambda db: db.execute(query, (value,)).fetchall())
