"""Counts what each team runs, and asks the access policies before that grows."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from agentenv_host.plugin.access import AccessPolicy, Use
from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.manifest import Size
from agentenv_host.sandboxes.records import Record


class Quotas:
    """A hibernated sandbox counts, since to its client it is running. So no quota refuses to wake one."""

    def __init__(self, unpaused: Callable[[], Iterable[Record]]) -> None:
        self.policies: Sequence[AccessPolicy] = ()
        self._unpaused = unpaused
        self._allowed: dict[str, tuple[str, Size]] = {}
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def running(self) -> dict[str, Use]:
        totals: dict[str, Use] = {}
        for team, size in ({each.id: (each.team, each.size) for each in self._unpaused()} | self._allowed).values():
            totals[team] = totals.get(team, Use()) + Use(1, size.memory_mib, size.cpu_count)
        return totals

    async def check_storage(self, team: str) -> None:
        for policy in self.policies:
            await policy.check_storage(team)

    async def check_build(self, size: Size) -> None:
        await self.check_storage(team := current_caller().team)
        for policy in self.policies:
            await policy.check_build(team, Use(0, size.memory_mib, size.cpu_count))

    def starting(self, sandbox_id: str, team: str, size: Size, *, is_new: bool) -> AbstractAsyncContextManager[None]:
        """It counts from now on, so a limit holds in a burst. The block starts it."""
        return self._allowing(sandbox_id, team, size, Use(1, size.memory_mib, size.cpu_count), is_new)

    def resizing(self, record: Record, size: Size) -> AbstractAsyncContextManager[None]:
        """During the block, the larger of its two sizes counts."""
        old = record.size
        larger = Size(cpu_count=max(old.cpu_count, size.cpu_count), memory_mib=max(old.memory_mib, size.memory_mib))
        added = Use(0, larger.memory_mib - old.memory_mib, larger.cpu_count - old.cpu_count)
        return nullcontext() if record.paused else self._allowing(record.id, record.team, larger, added, False)

    @asynccontextmanager
    async def _allowing(self, sandbox_id: str, team: str, size: Size, added: Use, is_new: bool) -> AsyncIterator[None]:
        async with self._turns.setdefault(team, asyncio.Lock()):
            for policy in self.policies:
                await policy.check_start(team, added, is_new=is_new)
            self._allowed[sandbox_id] = team, size
        try:
            yield
        finally:
            self._allowed.pop(sandbox_id, None)
