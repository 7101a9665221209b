"""The chunks that this node is fetching, for which later readers on other nodes may wait."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress


class Transfer:
    """The fetching thread or the event loop sets `outcome`. All else belongs to the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.outcome = Future[bytes]()
        self._ticket: int | None = None
        self._claimed, self._ended = asyncio.Event(), asyncio.Event()
        self.outcome.add_done_callback(lambda _: loop.call_soon_threadsafe(self._end))

    def note_ticket(self, ticket: int) -> None:
        self._ticket = ticket
        self._claimed.set()

    async def wait(self, ticket: int) -> bytes | None:
        """For the reader with that ticket. None if the transfer fails, or might be waiting for that very reader."""
        await self._claimed.wait()
        if self._ticket is not None and self._ticket < ticket:
            await self._ended.wait()
        with suppress(Exception):
            return self.outcome.result(timeout=0)
        return None

    def _end(self) -> None:
        self._claimed.set()
        self._ended.set()


class Transfers:
    """Thread-safe."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._current: dict[tuple[str, int], Transfer] = {}

    def find(self, key: str, number: int) -> Transfer | None:
        return self._current.get((key, number))

    @contextmanager
    def of(self, key: str, numbers: Sequence[int]) -> Iterator[dict[int, Transfer]]:
        """If two local layers have the same key and fetch the same chunk, peers find the earlier transfer."""
        own = {number: Transfer(self._loop) for number in numbers}
        with self._lock:
            listed = [n for n, transfer in own.items() if self._current.setdefault((key, n), transfer) is transfer]
        try:
            yield own
        finally:
            with self._lock:
                for number in listed:
                    del self._current[key, number]
