"""The changes of sandboxes' states: kept for a while, and passed to the plugins that observe them."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

from agentenv_host.plugin.sandboxes import Ending, Summary, Transition
from agentenv_host.state import logs, metrics

log = logging.getLogger(__name__)

MAX_KEPT = 10_000
HUNG_AFTER_S = 5
LAST_CALLS_S = 2


class _Observer:
    """With a thread and a queue of its own, so that it can hold up nobody but itself."""

    def __init__(self, plugin: str, call: Callable[[Transition], object], timeout_scale: float) -> None:
        self._plugin = plugin
        self._call = call
        self._hung_after_s = HUNG_AFTER_S * timeout_scale
        self._backlog = queue.SimpleQueue[Transition | None]()
        self._called_at: float | None = None
        self._complaints: dict[str, float | None] = {}
        self.thread = threading.Thread(target=self._work, name=f"observer {plugin}", daemon=True)
        self.thread.start()

    def tell(self, transition: Transition) -> None:
        if self._backlog.qsize() >= MAX_KEPT:
            self._complain(f"is {MAX_KEPT} transitions behind, and misses those that follow")
            return
        self._backlog.put(transition)

    def check(self) -> None:
        if (called_at := self._called_at) and time.monotonic() - called_at > self._hung_after_s:
            self._complain(f"has not returned within {self._hung_after_s:g} s")

    def finish(self) -> None:
        self._backlog.put(None)

    def _complain(self, problem: str) -> None:
        """Once for each call that it is stuck in."""
        if self._complaints.get(problem, 0) != self._called_at:
            self._complaints[problem] = self._called_at
            log.error("the observer of the plugin %s %s", self._plugin, problem)
            metrics.PLUGIN_FAILURES.labels(self._plugin).inc()

    def _work(self) -> None:
        while transition := self._backlog.get():
            self._called_at = time.monotonic()
            with logs.about(transition.sandbox.sandbox_id):
                try:
                    self._call(transition)
                except BaseException:
                    log.exception("the observer of the plugin %s failed", self._plugin)
                    metrics.PLUGIN_FAILURES.labels(self._plugin).inc()
            self._called_at = None


class Events:
    def __init__(self, observers: Mapping[str, Callable[[Transition], object]], timeout_scale: float) -> None:
        self._observers = [_Observer(plugin, call, timeout_scale) for plugin, call in observers.items()]
        self._scale = timeout_scale
        self.recent = deque[Transition](maxlen=MAX_KEPT)
        """Oldest first. No two have the same microsecond, so a reader can ask for those after a time."""

    def publish(self, sandbox: Summary, before: str | None, ending: Ending | None = None) -> None:
        at = max(time.time(), self.recent[-1].at + 2e-6 if self.recent else 0)
        self.recent.append(transition := Transition(at, sandbox, before and str(before), ending))
        for observer in self._observers:
            observer.tell(transition)

    def check_observers(self) -> None:
        """Logs those that hang."""
        for observer in self._observers:
            observer.check()

    def close(self) -> None:
        """Blocks a moment, for the observers to catch up."""
        for observer in self._observers:
            observer.finish()
        deadline = time.monotonic() + LAST_CALLS_S * self._scale
        for observer in self._observers:
            observer.thread.join(max(deadline - time.monotonic(), 0))
