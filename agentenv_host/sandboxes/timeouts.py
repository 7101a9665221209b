"""One timer for each sandbox that has a timeout or a retention period."""

import asyncio
import time
from collections.abc import Callable

MAX_SLEEP_S = 3600
"""Timeouts are wall-clock times and timers are not, so a far one is approached in steps."""


class Timeouts:
    def __init__(self, on_due: Callable[[str], object]) -> None:
        """`on_due` may be early or stale: it must look at the deadline again, under the sandbox's lock."""
        self._on_due = on_due
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def set(self, sandbox_id: str, deadline: float | None) -> None:
        if timer := self._timers.pop(sandbox_id, None):
            timer.cancel()
        if deadline is not None:
            delay_s = min(max(deadline - time.time(), 0.001), MAX_SLEEP_S)
            self._timers[sandbox_id] = asyncio.get_running_loop().call_later(delay_s, self._on_due, sandbox_id)

    def clear(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
