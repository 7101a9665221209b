import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.state.database import open_database
from agentenv_host.templates.job_table import JobTable
from agentenv_plugins.builder.fair_queue import FairQueue
from agentenv_plugins.builder.jobs import Jobs


async def test_pages_have_each_job_of_a_status_once_and_a_running_one_is_not_taken_for_failed(tmp_path):
    async def succeed(lease):
        pass

    async def fail(lease):
        raise InvalidError("no")

    async def wait(lease):
        began.set()
        await asyncio.Future()

    async def listed(*statuses, limit):
        found, after = [], None
        while page := await jobs.page("", statuses, after, limit):
            found += [report.id for report in page]
            after = page[-1].position()
        return found

    def start(work):
        job = jobs.new(work.__name__)
        job.report.created_at = 1.7e9 + len(started) // 2 * 0.1234567  # in pairs, and finer than a client sees
        started.append(job)
        return jobs.start(job, FairQueue(1), work)

    began, started = asyncio.Event(), []
    async with open_database(tmp_path) as database:
        jobs = Jobs(SimpleNamespace(node_id="", jobs=JobTable(database), lease=nullcontext), 1000)
        running = start(wait)
        await asyncio.gather(began.wait(), *(start(succeed if n % 110 else fail).outcome for n in range(230)))
        ordered = sorted((job.report for job in started), key=lambda each: (each.created_at, each.id), reverse=True)
        assert await listed("building", limit=5) == [running.report.id]
        assert await listed("error", limit=2) == [each.id for each in ordered if each.template == "fail"]
        assert await listed("building", "error", "ready", limit=33) == [each.id for each in ordered]
        await jobs.close()
        assert running.report.id in await listed("error", limit=9)
