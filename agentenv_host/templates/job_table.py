"""The stored reports of pulls, imports, pushes and builds. Only the builder provider knows what is in a report."""

from collections.abc import Iterator
from contextlib import contextmanager
from sqlite3 import Connection

from agentenv_host.plugin.callers import scoped
from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.state import logs, metrics
from agentenv_host.state.database import Database

MAX_REPORTS = 2000
"""Besides those of the templates that exist."""


class JobTable:
    """Each call is about the jobs of the current caller's team."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Counts the block as a job in the metrics, and not as part of the request that began it."""
        with logs.about(None), metrics.operation("job"):
            yield

    async def save(self, job_id: str, template: str, created_at: float, made: Snapshot | None, report: str) -> None:
        row = job_id, scoped(template), created_at, made and made.id, report

        def replace(db: Connection) -> None:
            db.execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", row)
            old = "SELECT id FROM unused_jobs ORDER BY created_at DESC LIMIT -1 OFFSET ?"
            db.execute(f"DELETE FROM jobs WHERE id IN ({old})", (MAX_REPORTS,))

        await self._database.run(replace, durable=False)

    async def reports(
        self, *, job_id: str = "", template: str = "", unpublished: bool = False, after: tuple[float, str] | None = None
    ) -> list[tuple[str, bool]]:
        """Up to 100, newest first, each with whether it is published: a template that exists was made by it.

        `after` is the time and id of the last one seen. Clients see times rounded to the microsecond.
        """
        source = "unused_jobs CROSS JOIN jobs USING (id)" if unpublished else "jobs"
        indexed = "id = ?1" if job_id else "template = ?2" if template else "TRUE"
        query = f"""
            SELECT report, EXISTS (SELECT 1 FROM templates WHERE build_id = jobs.id) FROM jobs WHERE id IN (
                SELECT id FROM {source} WHERE {indexed} AND +template >= ?5 AND +template < ?5 || '~'
                AND jobs.created_at <= ?3 + 1e-6
                AND (jobs.created_at < ?3 - 1e-6 OR id < ?4) ORDER BY jobs.created_at DESC, id DESC LIMIT 100
            ) ORDER BY created_at DESC, id DESC
        """
        values = job_id, scoped(template), *(after or (float("inf"), "")), scoped("")
        return await self._database.run(lambda db: db.execute(query, values).fetchall())
