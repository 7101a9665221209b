"""How a plugin makes the operations that create something safe to repeat."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Protocol, TypeVar

from aiohttp import web

KEY_HEADER = "Idempotency-Key"
REPLAYED_HEADER = "Idempotent-Replayed"

ResultT = TypeVar("ResultT")
Write = Callable[[Connection], object]


class Database(Protocol):
    async def run(self, work: Callable[[Connection], ResultT], *, durable: bool = True) -> ResultT:
        """Does `work` in a transaction of the agent's database, in another thread. It may be undone and repeated."""


@dataclass(frozen=True)
class Made:
    sandbox_ids: Sequence[str] = ()
    snapshots: Sequence[str] = ()
    """Only those whose name the agent chose. Taking a named one again replaces it."""


on_made = ContextVar[Callable[[Made], Write] | None]("on_made", default=None)
"""Is told of what a request is about to record. The write that it returns is part of the same transaction."""


def write_for(made: Made) -> Write:
    return listener(made) if (listener := on_made.get()) else lambda _: None


class Idempotency(Protocol):
    """Those of its methods that are marked as operations are added to the API."""

    async def once(self, request: web.Request, serve: Callable[[], Awaitable[web.Response]]) -> web.Response:
        """Answers a request that has the key's header, for an operation that is marked `idempotent`."""
