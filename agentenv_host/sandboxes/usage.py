"""A sandbox's open requests, and samples of its guest's use of processor, memory and disk."""

import time
from collections import deque
from collections.abc import Awaitable, Callable

from agentenv_host.vm.envd_client import Usage

MIN_INTERVAL_S = 1
MAX_SAMPLES = 720


class Traffic:
    """Clients' requests to the guest."""

    def __init__(self) -> None:
        self.open_count = 0
        self.changed_at = time.monotonic()

    def count(self, change: int) -> None:
        """A request has opened or closed."""
        self.open_count, self.changed_at = self.open_count + change, time.monotonic()


class UsageHistory:
    """As the guest reports it. It is asked only when a client asks, so an idle one stays idle."""

    def __init__(self) -> None:
        self._samples = deque[tuple[float, Usage]](maxlen=MAX_SAMPLES)

    async def refresh(self, ask: Callable[[], Awaitable[Usage]]) -> None:
        if not self._samples or time.time() - self._samples[-1][0] >= MIN_INTERVAL_S:
            usage = await ask()
            self._samples.append((time.time(), usage))

    def between(self, start: int | None, end: int | None) -> list[tuple[float, Usage]]:
        """Whole seconds, both included."""
        return [(at, usage) for at, usage in self._samples if (start or 0) <= at and (end is None or int(at) <= end)]
