"""When to reclaim memory from a guest, and how much. No I/O.

A balloon is never left inflated. The host frees each page that enters it, and allocates that page again only when the
guest next touches it, so deflating at once loses nothing.
"""

import math
from dataclasses import dataclass, replace

from agentenv_host.plugin.density import GuestMemory

MIB = 1 << 20
MIN_GROWTH = 16 * MIB
"""Less growth is not worth a round, which costs the guest some of its shared pages."""
NOISE = MIB
MIN_RESERVE = 16 * MIB
IDLE_UNDER_PRESSURE_S = 2
MAX_DOUBLINGS = 3


@dataclass(frozen=True)
class History:
    """How a VM's private memory has changed, in bytes."""

    low: int
    """The minimum since the last round."""
    level: int
    grew_at: float
    tried_at: float = -math.inf
    failures: int = 0
    """Consecutive rounds that found the guest busy, or did not reach their target."""

    def with_sample(self, private: int, now: float) -> "History":
        if private > self.level + NOISE:
            return replace(self, level=private, grew_at=now)
        return replace(self, low=min(self.low, private), level=min(self.level, private))

    def after_round(self, private: int, now: float, *, finished: bool) -> "History":
        if finished:
            return History(private, private, self.grew_at, now)
        return replace(self, tried_at=now, failures=self.failures + 1)


def is_due(history: History, traffic_at: float, now: float, idle_s: float, *, under_pressure: bool) -> bool:
    """Whether to start a round. Under memory pressure the guest need not be idle."""
    wait_s = min(idle_s, IDLE_UNDER_PRESSURE_S) if under_pressure else idle_s
    return (
        history.level - history.low >= MIN_GROWTH
        and now - history.tried_at >= wait_s * 2 ** min(history.failures, MAX_DOUBLINGS)
        and (under_pressure or now - max(history.grew_at, traffic_at) >= wait_s)
    )


def cache_to_drop(memory: GuestMemory, *, in_use: bool) -> int:
    return memory.cold_cache if in_use else memory.cache


@dataclass(frozen=True)
class Inflation:
    goal: int
    target: int = 0
    reached: int = 0
    stalled_s: float = 0

    @classmethod
    def start(cls, memory: GuestMemory, *, reports_free_pages: bool) -> "Inflation":
        """A guest fills its balloon from its smallest free blocks first, which are those that reporting misses."""
        return cls(memory.scattered if reports_free_pages else memory.free)


def next_step(inflation: Inflation, memory: GuestMemory, waited_s: float) -> Inflation | None:
    """The next balloon target, or None when it is time to deflate. It always leaves the guest its reserve."""
    spare = min(memory.free, memory.available) - max(memory.total // 16, MIN_RESERVE)
    most = min(inflation.goal, memory.ballooned + min(spare, memory.total // 4)) // MIB * MIB
    if most < memory.ballooned + MIB:
        return None
    if memory.ballooned > inflation.reached or not inflation.target:
        return Inflation(inflation.goal, most, memory.ballooned)
    return replace(inflation, target=min(inflation.target, most), stalled_s=inflation.stalled_s + waited_s)
