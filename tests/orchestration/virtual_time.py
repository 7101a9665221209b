"""An event loop that skips ahead to its next timer and starts no threads, so every run takes the same course."""

import asyncio
import selectors
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

from agentenv_host.plugin import threads

EPOCH = 1_800_000_000
THREAD_LATENCY_S = 0.0001


class Clock:
    """Has the functions of the module `time` that the core uses."""

    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def time(self):
        return EPOCH + self.now


class _Selector(selectors.SelectSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self._clock.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self._clock = clock
        self._last_result_at = 0
        super().__init__(_Selector(clock))

    def time(self):
        return self._clock.now

    def call_soon_threadsafe(self, callback, *arguments, context=None):
        return self.call_soon(callback, *arguments, context=context)

    def run_as_in_a_thread(self, work):
        """The work is done at once. Results arrive a moment later, and in order."""
        future = Future()
        future.set_running_or_notify_cancel()
        try:
            deliver = partial(future.set_result, work())
        except Exception as error:
            deliver = partial(future.set_exception, error)
        self._last_result_at = max(self._last_result_at, self.time()) + THREAD_LATENCY_S
        self.call_at(self._last_result_at, deliver)
        return future


def use_virtual_time(monkeypatch, clock):
    """Only the core's modules get the clock, and only a VirtualLoop's work is kept out of thread pools."""
    real_submit = ThreadPoolExecutor.submit

    def submit(pool, work, /, *arguments, **options):
        if isinstance(loop := asyncio._get_running_loop(), VirtualLoop):
            return loop.run_as_in_a_thread(partial(work, *arguments, **options))
        return real_submit(pool, work, *arguments, **options)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit)
    monkeypatch.setattr(threads, "threading", SimpleNamespace(Thread=lambda target, **_: SimpleNamespace(start=target)))
    for name, module in list(sys.modules.items()):
        if name.startswith("agentenv_host.") and vars(module).get("time") is time:
            monkeypatch.setattr(module, "time", clock)
