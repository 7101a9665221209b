"""Pulls, imports, pushes and builds: work that outlasts its request, queues, and keeps a log."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from sqlite3 import Connection
from typing import Literal

from pydantic import BaseModel, Field

from agentenv_host import logs, metrics
from agentenv_host.database import Database
from agentenv_host.plugin.errors import AgentenvError, CapacityError, HostError, NotFoundError
from agentenv_host.snapshots.catalog import Catalog, Hold, Snapshot

log = logging.getLogger(__name__)

MAX_OUTPUT_CHARACTERS = 1 << 20
CHARACTERS_PER_ENTRY = 64
MAX_REPORTS = 2000
"""Besides those of the templates that exist."""
_INTERRUPTED = "the agent stopped before it was done"

Status = Literal["waiting", "building", "ready", "error"]
Level = Literal["debug", "info", "warn", "error"]


class Entry(BaseModel):
    at: float
    level: Level
    message: str


class Report(BaseModel):
    """What is known of a job. This is a stored format."""

    format: Literal[1] = 1
    id: str = Field(default_factory=lambda: str(uuid.uuid4()))
    template: str
    """The name, without a tag."""
    created_at: float = Field(default_factory=time.time)
    status: Status = "waiting"
    step: str | None = None
    error: str | None = None
    entries: list[Entry] = []


class Job:
    def __init__(self, template: str) -> None:
        self.report = Report(template=template)
        self.outcome: asyncio.Future[Snapshot | AgentenvError] = asyncio.get_running_loop().create_future()
        self.holds: list[Hold] = []
        """Of those who wait for the snapshot. Each is given it before the job lets go."""
        self.followers: list[Job] = []
        self._output_left = MAX_OUTPUT_CHARACTERS

    def say(self, message: str, level: Level = "info") -> None:
        self.report.entries.append(Entry(at=time.time(), level=level, message=message))
        for follower in self.followers:
            follower.say(message, level)

    def output(self, line: str) -> None:
        """A line from a guest, which could send them for ever."""
        if self._output_left > 0:
            self._output_left -= len(line) + CHARACTERS_PER_ENTRY
            self.say(line)
            if self._output_left <= 0:
                self.say("The log is full, so further output is left out", "warn")

    async def snapshot(self, hold: Hold) -> Snapshot:
        self.holds.append(hold)
        if isinstance(outcome := await asyncio.shield(self.outcome), AgentenvError):
            raise outcome
        return outcome


Work = Callable[[Hold], Awaitable[Snapshot]]
Publish = Callable[[Snapshot], Awaitable[None]]


class Jobs:
    def __init__(self, database: Database, catalog: Catalog, limit: int) -> None:
        self._database = database
        self._catalog = catalog
        self._limit = limit
        self._active: dict[str, tuple[Job, asyncio.Task[None]]] = {}
        self._leaders: dict[str, Job] = {}
        self._closed = False

    def leader(self, key: str) -> Job | None:
        return self._leaders.get(key)

    def check_room(self) -> None:
        if self._closed:
            raise CapacityError("the agent is stopping")
        # What a job needs must not wait for room that only the end of that job would make.
        is_for_a_job = any(task is asyncio.current_task() for _, task in self._active.values())
        if len(self._active) >= self._limit and not is_for_a_job:
            message = f"this host has the maximum number of concurrent builds and pulls, {self._limit}"
            raise CapacityError(message, hint="try again later, or raise templates.max_jobs")

    def start(
        self, job: Job, lane: asyncio.Semaphore, work: Work, *, key: str | None = None, publish: Publish | None = None
    ) -> Job:
        """Of jobs with the same key at one time, only the first does the work. Each publishes the result."""

        async def in_turn(hold: Hold) -> Snapshot:
            if lane.locked():
                job.say("Waiting for its turn")
            async with lane:
                return await work(hold)

        async def follow(hold: Hold) -> Snapshot:
            assert leader
            try:
                return await hold.get((await leader.snapshot(hold)).id)
            finally:
                job.report.step = leader.report.step

        self.check_room()
        job.report.status = "building"
        if leader := self._leaders.get(key or ""):
            job.say(f"The same work is under way as {leader.report.id}")
            job.report.entries += leader.report.entries
            leader.followers.append(job)
        elif key:
            self._leaders[key] = job
        self._active[job.report.id] = job, asyncio.create_task(self._run(job, follow if leader else in_turn, publish))
        return job

    async def report(self, job_id: str) -> Report:
        if job_id in self._active:
            return self._active[job_id][0].report
        for report in await self._stored("id = ?", job_id):
            return report
        raise NotFoundError(f"build {job_id[:64]!r} not found")

    async def reports(self, template: str) -> list[Report]:
        """Newest first."""
        active = {job.report.id: job.report for job, _ in self._active.values() if job.report.template == template}
        reports = {report.id: report for report in await self._stored("template = ?", template)} | active
        return sorted(reports.values(), key=lambda report: -report.created_at)

    async def close(self) -> None:
        self._closed = True
        if tasks := [task for _, task in self._active.values()]:
            await asyncio.sleep(0)  # a task that never began would not end its job
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _run(self, job: Job, work: Work, publish: Publish | None) -> None:
        report, snapshot = job.report, None
        outcome: Snapshot | AgentenvError
        try:
            async with self._catalog.hold() as hold:
                with logs.about(None), metrics.operation("job"):
                    await self._save(report.model_copy(update={"status": "error", "error": _INTERRUPTED}), None)
                    outcome = snapshot = await work(hold)
                    if publish:
                        await publish(snapshot)
                self._resign(job)
                while job.holds:
                    await job.holds.pop().get(snapshot.id)
        except AgentenvError as error:
            outcome = error
        except asyncio.CancelledError:
            outcome = HostError(_INTERRUPTED)
        except Exception:
            log.exception("job %s failed", report.id)
            outcome = HostError("the agent failed; its log has the reason")
        self._resign(job)
        failed = isinstance(outcome, AgentenvError)
        final = {"status": "error", "error": str(outcome)} if failed else {"status": "ready", "step": None}
        try:
            await self._save(report.model_copy(update=final), snapshot)
        except AgentenvError as error:
            log.error("cannot record the end of job %s: %s", report.id, error)
        finally:
            del self._active[report.id]
            job.outcome.set_result(outcome)

    def _resign(self, job: Job) -> None:
        self._leaders = {key: leader for key, leader in self._leaders.items() if leader is not job}

    async def _save(self, report: Report, snapshot: Snapshot | None) -> None:
        def replace(db: Connection) -> None:
            row = report.id, report.template, report.created_at, snapshot and snapshot.id, report.model_dump_json()
            db.execute("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?)", row)
            old = "SELECT id FROM jobs ORDER BY created_at DESC LIMIT -1 OFFSET ?"
            db.execute(
                f"DELETE FROM jobs WHERE id IN ({old}) AND id NOT IN (SELECT build_id FROM templates)", (MAX_REPORTS,)
            )

        await self._database.run(replace, durable=False)

    async def _stored(self, condition: str, value: str) -> list[Report]:
        """One that has published its template is ready, even if the agent died before it could say so."""
        published = "EXISTS (SELECT 1 FROM templates WHERE build_id = jobs.id)"
        query = f"SELECT report, {published} FROM jobs WHERE {condition} ORDER BY created_at DESC LIMIT 100"
        rows = await self._database.run(lambda db: db.execute(query, (value,)).fetchall())
        ready = {"status": "ready", "error": None}
        return [Report.model_validate_json(text).model_copy(update=ready if done else {}) for text, done in rows]
