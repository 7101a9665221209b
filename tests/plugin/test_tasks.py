"""Work goes on without its caller, and its failure is then logged once."""

import asyncio
import gc

import pytest

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.tasks import Tasks, uninterrupted


async def fail(error):
    await asyncio.sleep(0)
    raise error


@pytest.mark.parametrize(("kind", "has_traceback"), [(UnavailableError, False), (KeyError, True)])
async def test_a_failure_after_the_caller_has_left_is_logged_once(kind, has_traceback, caplog):
    uninterrupted(fail(kind("too late"))).cancel()
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
    gc.collect()
    (record,) = caplog.records
    assert (record.name, bool(record.exc_info)) == ("agentenv_host.plugin.tasks", has_traceback)
    assert "too late" in record.getMessage()


async def test_a_failure_that_reaches_the_caller_is_not_logged(caplog):
    with pytest.raises(UnavailableError):
        await uninterrupted(fail(UnavailableError("in time")))
    assert not caplog.records


async def test_tasks_are_held_until_they_end_or_are_cancelled():
    tasks = Tasks()
    quick, endless = tasks.start(asyncio.sleep(0)), tasks.start(asyncio.Event().wait())
    await quick
    assert tasks == {endless}
    await tasks.cancel()
    assert (tasks, endless.cancelled()) == (set(), True)
