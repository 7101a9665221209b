"""Pulls, imports, pushes and builds: work that outlasts its request, queues, and keeps a log."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Literal

from pydantic import BaseModel, Field

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.callers import current_caller, scoped
from agentenv_host.plugin.errors import AgentenvError, CapacityError, HostError, NotFoundError
from agentenv_host.plugin.pages import Position
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_plugins.builder.fair_queue import FairQueue

log = logging.getLogger(__name__)

MAX_OUTPUT_CHARACTERS = 1 << 20
CHARACTERS_PER_ENTRY = 64
_INTERRUPTED = "the agent stopped before it was done"

Status = Literal["waiting", "building", "ready", "error"]
Level = Literal["debug", "info", "warn", "error"]
Outcome = Snapshot | AgentenvError | None
"""None for a job that succeeds and leaves nothing here."""


class Entry(BaseModel):
    at: float
    level: Level
    message: str


class Report(BaseModel):
    """What is known of a job. This is a stored format."""

    format: Literal[1] = 1
    id: str
    template: str
    """The name, without a tag."""
    created_at: float = Field(default_factory=time.time)
    status: Status = "waiting"
    step: str | None = None
    error: str | None = None
    entries: list[Entry] = []

    def position(self) -> Position:
        """In a list. The time is as clients see it."""
        return round(self.created_at, 6), self.id


class Job:
    def __init__(self, job_id: str, template: str) -> None:
        self.report = Report(id=job_id, template=template)
        self.team = current_caller().team
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.leases: list[Lease] = []
        """Of those who wait for the snapshot. Each gets it before the job's own lease ends."""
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

    async def snapshot(self, lease: Lease) -> Snapshot:
        snapshot = await self.result(lease)
        assert snapshot
        return snapshot

    async def result(self, lease: Lease) -> Snapshot | None:
        self.leases.append(lease)
        if isinstance(outcome := await asyncio.shield(self.outcome), AgentenvError):
            raise outcome
        return outcome


Work = Callable[[Lease], Awaitable[Snapshot | None]]
Publish = Callable[[Snapshot], Awaitable[None]]


class Jobs:
    """A job runs for the team of the caller that started it. No other team sees it, or follows it."""

    def __init__(self, services: BuilderServices, limit: int) -> None:
        self._node_id = services.node_id
        self._table = services.jobs
        self._lease = services.lease
        self._limit = limit
        self._active: dict[str, tuple[Job, asyncio.Task[None]]] = {}
        self._leaders: dict[str, Job] = {}
        self._closed = False

    def new(self, template: str) -> Job:
        """Its id is a UUID, whose start tells other nodes where to ask about it."""
        return Job(self._node_id + str(uuid.uuid4())[len(self._node_id) :], template)

    def leader(self, key: str) -> Job | None:
        return self._leaders.get(scoped(key))

    def check_room(self) -> None:
        if self._closed:
            raise CapacityError("the agent is stopping")
        # What a job needs must not wait for room that only the end of that job would make.
        is_for_a_job = any(task is asyncio.current_task() for _, task in self._active.values())
        team = current_caller().team  # one limit for all would let a team keep the others out of the queue
        if sum(job.team == team for job, _ in self._active.values()) >= self._limit and not is_for_a_job:
            message = f"this host has the maximum number of concurrent builds and pulls, {self._limit}"
            raise CapacityError(message, hint="try again later, or raise templates.max_jobs")

    def start(
        self, job: Job, queue: FairQueue, work: Work, *, key: str | None = None, publish: Publish | None = None
    ) -> Job:
        """Of jobs with the same key at one time, only the first does the work. Each publishes the result."""

        async def queued(lease: Lease) -> Snapshot | None:
            if queue.is_full:
                job.say("Waiting for its turn")
            async with queue.place(job.team):
                return await work(lease)

        async def follow(lease: Lease) -> Snapshot | None:
            assert leader
            try:
                snapshot = await leader.result(lease)
                return await lease.get(snapshot.id) if snapshot else None
            finally:
                job.report.step = leader.report.step

        self.check_room()
        job.report.status = "building"
        if leader := self.leader(key or ""):
            job.say(f"The same work is under way as {leader.report.id}")
            job.report.entries += leader.report.entries
            leader.followers.append(job)
        elif key:
            self._leaders[scoped(key)] = job
        self._active[job.report.id] = job, asyncio.create_task(self._run(job, follow if leader else queued, publish))
        return job

    async def report(self, job_id: str) -> Report:
        if job_id in self._active and self._active[job_id][0].team == current_caller().team:
            return self._active[job_id][0].report
        for row in await self._table.reports(job_id=job_id):
            return _stored(*row)
        raise NotFoundError(f"build {job_id[:64]!r} not found")

    async def page(
        self, template: str, statuses: Collection[Status], after: Position | None, limit: int
    ) -> list[Report]:
        """Newest first, and of every template if none is named. A job is stored as it starts."""
        found: list[Report] = []
        while len(found) < limit:
            active = dict(self._active)  # one may end as we read, and another start
            rows = await self._table.reports(template=template, unpublished="ready" not in statuses, after=after)
            if not (reports := [_stored(*row) for row in rows]):
                break
            live = {job_id: job.report for job_id, (job, _) in (active | self._active).items()}
            found += [each for report in reports if (each := live.get(report.id, report)).status in statuses]
            after = reports[-1].position()
        return found[:limit]

    async def page_of(
        self, job_ids: Iterable[str], statuses: Collection[Status], after: Position | None
    ) -> list[Report]:
        """The same among these, which have ended. Those of other nodes are left out."""
        reports = [_stored(*row) for job_id in job_ids for row in await self._table.reports(job_id=job_id, after=after)]
        return sorted((each for each in reports if each.status in statuses), key=Report.position, reverse=True)

    async def close(self) -> None:
        self._closed = True
        if tasks := [task for _, task in self._active.values()]:
            await asyncio.sleep(0)  # a task that never began would not end its job
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _run(self, job: Job, work: Work, publish: Publish | None) -> None:
        report, snapshot = job.report, None
        outcome: Outcome
        try:
            async with self._lease() as lease:
                with self._table.timing():
                    await self._save(report.model_copy(update={"status": "error", "error": _INTERRUPTED}), None)
                    outcome = snapshot = await work(lease)
                    if snapshot and publish:
                        await publish(snapshot)
                self._stop_leading(job)
                while snapshot and job.leases:
                    await job.leases.pop().get(snapshot.id)
        except AgentenvError as error:
            outcome = error
        except asyncio.CancelledError:
            outcome = HostError(_INTERRUPTED)
        except Exception:
            log.exception("job %s failed", report.id)
            outcome = HostError("the agent failed; its log has the reason")
        self._stop_leading(job)
        failed = isinstance(outcome, AgentenvError)
        final = {"status": "error", "error": str(outcome)} if failed else {"status": "ready", "step": None}
        try:
            await self._save(report.model_copy(update=final), snapshot)
        except AgentenvError as error:
            log.error("cannot record the end of job %s: %s", report.id, error)
        finally:
            del self._active[report.id]
            job.outcome.set_result(outcome)

    def _stop_leading(self, job: Job) -> None:
        self._leaders = {key: leader for key, leader in self._leaders.items() if leader is not job}

    async def _save(self, report: Report, snapshot: Snapshot | None) -> None:
        await self._table.save(report.id, report.template, report.created_at, snapshot, report.model_dump_json())


def _stored(text: str, is_published: bool) -> Report:
    """One that has published its template is ready, even if the agent died before it could say so."""
    report = Report.model_validate_json(text)
    return report.model_copy(update={"status": "ready", "error": None}) if is_published else report
