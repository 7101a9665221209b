"""Blocking calls, kept off the event loop."""

import _thread
import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_with_threads: set[object] = set()


def has_threads() -> bool:
    return bool(_with_threads)


class Worker:
    """A thread for the length of one request, which runs its calls in order.

    There is no shared pool: a hung mount then holds up only the requests that touch it, and an idle envd
    has a single thread, which `spawn` needs for its fast path. It is a bare thread, since `threading` and
    `concurrent.futures` would take longer to start and end one than most requests take.
    """

    def __enter__(self) -> Self:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._on_exit = ExitStack()
        _start(self, self._work)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._calls.put(None)

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put(partial(_call, result, function, args))
        return result

    def on_exit(self, callback: Callable[[], object]) -> None:
        """Run `callback` last, so that it cannot race with a call that a cancelled request left running."""
        self._on_exit.callback(callback)

    def _work(self) -> None:
        with self._on_exit:
            while call := self._calls.get():
                call()


def in_thread(function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
    """Like a `Worker` with one call, whose thread ends without waiting to be told."""
    result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    _start(result, partial(_call, result, function, args))
    return result


def _start(owner: object, work: Callable[[], None]) -> None:
    def counted() -> None:
        try:
            work()
        finally:
            _with_threads.discard(owner)

    _with_threads.add(owner)
    try:
        _thread.start_new_thread(counted, ())
    except RuntimeError:
        _with_threads.discard(owner)
        raise


def _call(result: asyncio.Future[Any], function: Callable[..., object], args: tuple[object, ...]) -> None:
    try:
        settle = partial(result.set_result, function(*args))
    except Exception as error:
        settle = partial(result.set_exception, error)
    result.get_loop().call_soon_threadsafe(lambda: result.cancelled() or settle())
