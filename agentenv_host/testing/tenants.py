"""Guests for a density provider to work on. They are models, so that a test can make one fail or hang at will."""

import asyncio
import time

from agentenv_host.plugin.density import GuestMemory, Tenant
from agentenv_host.plugin.errors import GuestError

MIB = 1 << 20
TOTAL = 1024 * MIB
NEEDED = 128 * MIB
_BALLOON_STEP = 64 * MIB


class ModelTenant(Tenant):
    """It has long been idle. It once used all its memory, of which half is now cache and most of the rest is free."""

    reports_free_pages = False
    initial_bytes = 16 * MIB

    def __init__(self, sandbox_id: str, *, has_balloon: bool) -> None:
        self.sandbox_id = sandbox_id
        self.has_balloon = has_balloon
        self.fails = False
        self.hangs = False
        """In all that needs the guest's help. A balloon's target is set by its VMM."""
        self.calls = 0
        self.targets = [0]
        self._cache = TOTAL // 2
        self._ballooned = 0
        self._traffic_at = time.monotonic() - 3600

    @property
    def private_bytes(self) -> int:
        return TOTAL - max(self.targets)

    @property
    def traffic_at(self) -> float:
        return self._traffic_at

    @property
    def has_given_memory(self) -> bool:
        return any(self.targets) or self._cache < TOTAL // 2

    async def memory(self) -> GuestMemory:
        await self._answer()
        self._ballooned = min(self.targets[-1], self._ballooned + _BALLOON_STEP, TOTAL - NEEDED - self._cache)
        free = TOTAL - NEEDED - self._cache - self._ballooned
        return GuestMemory(TOTAL, free, free + self._cache, free, self._cache, self._cache, self._ballooned)

    async def is_computing(self) -> bool:
        await self._answer()
        return False

    async def drop_cache(self, size_bytes: int) -> None:
        await self._answer()
        self._cache = max(self._cache - size_bytes, 0)

    async def resize_balloon(self, size_bytes: int) -> None:
        self.calls += 1
        await asyncio.sleep(0)
        self.targets.append(size_bytes)

    async def _answer(self) -> None:
        self.calls += 1
        await (asyncio.Event().wait() if self.hangs else asyncio.sleep(0))
        if self.fails:
            raise GuestError("the guest did not answer")
