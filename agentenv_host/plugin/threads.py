"""Blocking work that may take minutes."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

ResultT = TypeVar("ResultT")


async def in_own_thread(work: Callable[[], ResultT]) -> ResultT:
    """Unlike `asyncio.to_thread`, it keeps no create or capture waiting for a thread, nor the agent from exiting."""
    outcome = Future[ResultT]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
