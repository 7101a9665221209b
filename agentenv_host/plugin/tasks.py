"""Work that outlives whoever started it, such as a request whose client leaves."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from agentenv_host.plugin.errors import AgentenvError

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")


class Tasks(set[asyncio.Task[Any]]):
    """Those that are under way. The event loop holds its tasks only weakly."""

    def start(self, work: Coroutine[Any, Any, ResultT], context: Context | None = None) -> asyncio.Task[ResultT]:
        self.add(task := asyncio.create_task(work, context=context))
        task.add_done_callback(self.discard)
        return task

    async def cancel(self) -> None:
        """Returns when all have ended."""
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)


def shielded(task: asyncio.Future[ResultT]) -> asyncio.Future[ResultT]:
    """As `asyncio.shield`. A failure that nobody waits for any more is logged, with a traceback only if it is a bug."""

    def report(_: object) -> None:
        if waiter.cancelled() and not task.cancelled() and (error := task.exception()):
            is_a_bug = not isinstance(error, AgentenvError)
            log.warning("a call failed after its caller had left: %s", error, exc_info=error if is_a_bug else None)

    waiter = asyncio.shield(task)
    task.add_done_callback(report)
    return waiter


_uninterrupted = Tasks()


def uninterrupted(work: Coroutine[Any, Any, ResultT]) -> Awaitable[ResultT]:
    """Cancelling whoever awaits the result does not cancel the work."""
    return shielded(_uninterrupted.start(work))
