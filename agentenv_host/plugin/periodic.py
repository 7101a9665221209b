"""Periodic background tasks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from agentenv_host.plugin.errors import AgentenvError

log = logging.getLogger(__name__)

RETRY_S = 1


async def repeat(doing: str, step: Callable[[], Awaitable[float]]) -> None:
    """`step` returns how long to wait. A failure is logged once, however often it recurs."""
    last_failure = None
    while True:
        try:
            wait_s, last_failure = await step(), None
        except Exception as error:
            if repr(error) != last_failure:
                log.error("cannot %s: %s", doing, error, exc_info=not isinstance(error, AgentenvError))
            wait_s, last_failure = RETRY_S, repr(error)
        await asyncio.sleep(wait_s)
