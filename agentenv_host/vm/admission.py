"""Admission control: the queue in which every VM waits for room on the host before it starts."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

from agentenv_host.plugin.errors import HOST_IS_FULL, CapacityError, InvalidError
from agentenv_host.state.config import Config
from agentenv_host.state.metrics import phase
from agentenv_host.vm import host_usage
from agentenv_host.vm.capacity import Capacity, Claim

_DRAINED = "it has been drained"


@dataclass(frozen=True)
class _Waiter:
    claim: Claim
    returning: bool
    deadline: float
    turn: asyncio.Future[None]


class Admission:
    """First come, first served, except that a sandbox that was admitted before goes ahead of new ones."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._home = config.agent.home
        self._free_starts = config.sandboxes.parallel_starts
        self._claims: set[Claim] = set()
        self._returning, self._new = deque[_Waiter](), deque[_Waiter]()
        self._capacity = Capacity(config.capacity, host_usage.read_host(self._home), ())
        self._closed = False
        # Not the default pool, where slow work could hold up a measurement until the OOM killer has run.
        self._measuring = ThreadPoolExecutor(1, "measure")
        self.drained = False

    @property
    def waiting_count(self) -> int:
        return len(self._returning) + len(self._new)

    @property
    def is_saturated(self) -> bool:
        """As many VMs are starting as may at once."""
        return not self._free_starts

    def capacity(self) -> Capacity:
        if self._capacity.settings is not self._config.capacity:  # they have been reloaded
            self._capacity = Capacity(self._config.capacity, self._capacity.host, self._claims)
        return self._capacity

    def lack(self, claim: Claim) -> str | None:
        """Why a new sandbox would not be admitted now."""
        return _DRAINED if self.drained else self.capacity().lack(claim, returning=False)

    async def measure(self) -> None:
        """Until the next call, all is decided by this reading."""
        pids = {claim: claim.pid for claim in self._claims if claim.pid}
        host, sizes = await asyncio.get_running_loop().run_in_executor(
            self._measuring,
            lambda: (host_usage.read_host(self._home), [host_usage.private_bytes(pid) for pid in pids.values()]),
        )
        for claim, size in zip(pids, sizes, strict=True):
            claim.private, claim.peak = size, max(claim.peak, size)
        self._capacity = Capacity(self._config.capacity, host, self._claims)
        self._advance()

    async def shared_bytes(self) -> int:
        return await asyncio.to_thread(host_usage.shared_bytes, [claim.pid for claim in self._claims if claim.pid])

    @asynccontextmanager
    async def starting(self, claim: Claim, *, returning: bool, replacing: Claim | None = None) -> AsyncIterator[None]:
        """Wait for room and for a turn to start. If the block succeeds, the claim stands until it is released."""
        if self.drained:
            raise _refusal(_DRAINED)
        if not returning and not self.capacity().could_ever_hold(claim):
            raise InvalidError("the sandbox is too large for this host", hint="see the table [capacity]")
        if not returning and len(self._new) >= self._config.capacity.max_waiting:
            raise _refusal(f"{len(self._new)} are waiting to start, which is capacity.max_waiting")
        queue, turn = self._returning if returning else self._new, asyncio.get_running_loop().create_future()
        queue.append(waiter := _Waiter(claim, returning, time.monotonic() + self._config.capacity.max_wait_s, turn))
        if replacing:  # only now, or another would take its place
            self._discard(replacing)
        self._advance()
        succeeded = False
        try:
            with phase("admission"):
                await turn
            yield
            succeeded = True
        finally:
            if turn.done() and not turn.cancelled() and not turn.exception():  # the block may have released the claim
                self._free_starts += 1
            elif waiter in queue:
                queue.remove(waiter)
            if not succeeded:
                self._discard(claim)
            self._advance()

    def adopt(self, claim: Claim) -> None:
        if claim not in self._claims:
            self._claims.add(claim)
            self._capacity.count(claim, 1)

    def release(self, claim: Claim) -> None:
        self._discard(claim)
        self._advance()

    def _discard(self, claim: Claim) -> None:
        if claim in self._claims:
            self._claims.remove(claim)
            self._capacity.count(claim, -1)

    def close(self) -> None:
        """From now on nobody waits for room."""
        self._closed = True
        self._advance()

    def set_drained(self, drained: bool) -> None:
        """While it is, nothing is admitted."""
        self.drained = drained
        for queue in (self._returning, self._new) if drained else ():
            while queue:
                _refuse(queue.popleft(), _DRAINED)

    def _advance(self) -> None:
        lack = None
        while (queue := self._returning or self._new) and self._free_starts and not lack:
            first = queue[0]
            if not (lack := self.capacity().lack(first.claim, returning=first.returning)):
                queue.popleft()
                if not first.turn.cancelled():
                    self.adopt(first.claim)
                    self._free_starts -= 1
                    first.turn.set_result(None)
        if not lack:  # a wait for a turn alone is sure to end by itself
            return
        for queue in (self._returning, self._new):
            while queue and (self._closed or queue[0].deadline <= time.monotonic()):
                _refuse(queue.popleft(), lack)


def _refuse(waiter: _Waiter, reason: str) -> None:
    if not waiter.turn.cancelled():
        waiter.turn.set_exception(_refusal(reason))


def _refusal(reason: str) -> CapacityError:
    return CapacityError(f"{HOST_IS_FULL}: {reason}", hint="try again later")
