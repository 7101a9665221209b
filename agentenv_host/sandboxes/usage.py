"""How a sandbox is being used."""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

MIN_INTERVAL_S = 1
MAX_SAMPLES = 720

_Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Usage(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel)
    cpu_count: _Count
    cpu_used_pct: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    mem_used: _Count
    mem_total: _Count
    mem_cache: _Count
    disk_used: _Count
    disk_total: _Count


class Traffic:
    """Clients' requests to the guest."""

    def __init__(self) -> None:
        self.open_count = 0
        self.changed_at = time.monotonic()

    def count(self, change: int) -> None:
        """A request has opened or closed."""
        self.open_count, self.changed_at = self.open_count + change, time.monotonic()


class UsageHistory:
    """By the guest's own word. It is asked only when a client asks, so an idle one stays idle."""

    def __init__(self) -> None:
        self._samples = deque[tuple[float, Usage]](maxlen=MAX_SAMPLES)

    async def refresh(self, ask: Callable[[], Awaitable[Usage]]) -> None:
        if not self._samples or time.time() - self._samples[-1][0] >= MIN_INTERVAL_S:
            usage = await ask()
            self._samples.append((time.time(), usage))

    def between(self, start: int | None, end: int | None) -> list[tuple[float, Usage]]:
        """Whole seconds, both included."""
        return [(at, usage) for at, usage in self._samples if (start or 0) <= at and (end is None or int(at) <= end)]
