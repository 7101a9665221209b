"""Blocking calls, kept off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Worker:
    """A thread for the length of one request, which runs its calls in order.

    There is no shared pool: a hung mount then holds up only the requests that touch it, and an idle envd
    has a single thread, which `spawn` needs for its fast path.
    """

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._on_exit: list[Callable[[], object]] = []
        return self

    def __exit__(self, *exc_info: object) -> None:
        for callback in self._on_exit:
            self._thread.submit(callback)
        self._thread.shutdown(wait=False)

    async def run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *args))

    def on_exit(self, callback: Callable[[], object]) -> None:
        """Run `callback` last, so that it cannot race with a call that a cancelled request left running."""
        self._on_exit.append(callback)


async def in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    with Worker() as worker:
        return await worker.run(function, *args)
