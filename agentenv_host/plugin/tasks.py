"""Work that must finish even if its client leaves."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")

_under_way: set[asyncio.Future[Any]] = set()  # the event loop holds its tasks only weakly


def uninterrupted(work: Awaitable[ResultT]) -> Awaitable[ResultT]:
    """Cancelling whoever awaits the result does not cancel the work."""
    _under_way.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_under_way.discard)
    return asyncio.shield(task)
