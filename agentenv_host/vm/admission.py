"""Admission control: the queue in which every VM waits for room on the host before it starts."""

import asyncio
import copy
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.errors import HOST_IS_FULL, CapacityError, InvalidError
from agentenv_host.state.config import Config
from agentenv_host.state.metrics import phase
from agentenv_host.vm import host_usage
from agentenv_host.vm.capacity import Capacity, Claim

_DRAINED = "it has been drained"
_RETURNING = None
"""In place of a team, for the queue of the sandboxes that were admitted before."""


@dataclass(frozen=True)
class _Waiter:
    claim: Claim
    returning: bool
    deadline: float
    turn: asyncio.Future[None]


class Admission:
    """Round-robin among teams, and first come, first served within each. Sandboxes admitted before go first."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._home = config.agent.home
        self._free_starts = config.sandboxes.parallel_starts
        self._claims: set[Claim] = set()
        self._queues: dict[str | None, deque[_Waiter]] = {}
        """In the order of their turns. An empty one is removed."""
        self._capacity = Capacity(config.capacity, host_usage.read_host(self._home), ())
        self._closed = self._readmits = False
        # Not the default pool, where slow work could hold up a measurement until the OOM killer has run.
        self._measuring = ThreadPoolExecutor(1, "measure")
        self.drained = False

    @property
    def waiting_count(self) -> int:
        return sum(map(len, self._queues.values()))

    def waiting_by_team(self) -> dict[str, int]:
        return {team: len(queue) for team, queue in self._queues.items() if team}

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

    def room_for(self, claim: Claim, most: int) -> int:
        """How many such sandboxes would be admitted now, after those that are waiting."""
        capacity, count = copy.copy(self.capacity()), 0
        for queue in self._queues.values():
            for waiter in queue:
                capacity.count(waiter.claim, 1)
        while count < most and not (self.drained or capacity.lack(claim, returning=False)):
            capacity.count(claim, 1)
            count += 1
        return count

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
    async def starting(
        self,
        claim: Claim,
        *,
        returning: bool,
        replacing: Claim | None = None,
        team: str = DEFAULT_TEAM,
        patient: bool = True,
    ) -> AsyncIterator[None]:
        """Wait for room and for a turn to start. If the block succeeds, the claim stands until it is released.

        One that is not `patient` waits only for a turn.
        """
        if self.drained and not (returning and self._readmits):
            raise _refusal(_DRAINED)
        if not returning and not self.capacity().could_ever_hold(claim):
            raise InvalidError("the sandbox is too large for this host", hint="see the table [capacity]")
        if not returning and (count := len(self._queues.get(team, ()))) >= self._config.capacity.max_waiting:
            raise _refusal(f"{count} are waiting to start, which is capacity.max_waiting")
        name = _RETURNING if returning else team
        queue, turn = self._queues.setdefault(name, deque()), asyncio.get_running_loop().create_future()
        deadline = time.monotonic() + (self._config.capacity.max_wait_s if patient else 0)
        queue.append(waiter := _Waiter(claim, returning, deadline, turn))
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
                if not queue:
                    del self._queues[name]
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
        if drained:
            self._refuse_due(math.inf, _DRAINED)

    @contextmanager
    def readmitting(self) -> Iterator[None]:
        """During the block, a drained host still wakes and rolls back the sandboxes that it has."""
        self._readmits = True
        try:
            yield
        finally:
            self._readmits = False

    def _advance(self) -> None:
        lack = None
        while self._queues and self._free_starts and not lack:
            name = _RETURNING if _RETURNING in self._queues else next(iter(self._queues))
            first = (queue := self._queues[name])[0]
            if not (lack := self.capacity().lack(first.claim, returning=first.returning)):
                queue.popleft()
                if not first.turn.cancelled():
                    self.adopt(first.claim)
                    self._free_starts -= 1
                    first.turn.set_result(None)
                    self._queues[name] = self._queues.pop(name)  # its next turn is after every other team's
                if not queue:
                    del self._queues[name]
        if lack:  # a wait for a turn alone is sure to end by itself
            self._refuse_due(math.inf if self._closed else time.monotonic(), lack)

    def _refuse_due(self, now: float, reason: str) -> None:
        for queue in self._queues.values():
            while queue and queue[0].deadline <= now:
                _refuse(queue.popleft(), reason)
        self._queues = {name: queue for name, queue in self._queues.items() if queue}


def _refuse(waiter: _Waiter, reason: str) -> None:
    if not waiter.turn.cancelled():
        waiter.turn.set_exception(_refusal(reason))


def _refusal(reason: str) -> CapacityError:
    return CapacityError(f"{HOST_IS_FULL}: {reason}", hint="try again later")
