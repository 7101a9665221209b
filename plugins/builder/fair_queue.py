"""A limit on how much runs at once, shared fairly among teams."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class FairQueue:
    """A free place goes to the waiting team that has the fewest, and among those by round-robin."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._held = Counter[str]()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        """In the order of their turns. An empty one is removed."""

    @property
    def is_full(self) -> bool:
        return self._held.total() >= self._places

    @asynccontextmanager
    async def place(self, team: str) -> AsyncIterator[None]:
        self._waiting.setdefault(team, deque()).append(turn := asyncio.Future[None]())
        self._advance()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._held -= Counter([team])
                self._advance()

    def _advance(self) -> None:
        while self._waiting and not self.is_full:
            team = min(self._waiting, key=self._held.__getitem__)
            if not (turn := self._waiting[team].popleft()).cancelled():
                self._held[team] += 1
                turn.set_result(None)
                self._waiting[team] = self._waiting.pop(team)
            if not self._waiting[team]:
                del self._waiting[team]
