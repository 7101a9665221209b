"""At a layer's first miss, fetches in the background the chunks that its trace lists."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.ublk_overlaybd import traces
from agentenv_plugins.ublk_overlaybd.chunk_cache import ChunkCache
from agentenv_plugins.ublk_overlaybd.chunk_source import ChunkSource

log = logging.getLogger(__name__)

THREADS = 16
THREADS_PER_LAYER = 4
MAX_LAYERS = 256
"""Whose prefetch is remembered. What is left of an older one is dropped, which bounds the backlog."""
REPEAT_AFTER_S = 600
"""A miss after this long starts another, since the trace may have grown, or its chunks have been evicted."""

InBackground = Callable[[Callable[[], None]], object]


@dataclass
class _Prefetch:
    started_at: float
    runs: deque[list[int]] = field(default_factory=deque)
    stopped: bool = False


class Prefetcher:
    """Thread-safe. A failure costs a line of the log, and leaves the chunks to be fetched as they are read."""

    def __init__(self, cache: ChunkCache, in_background: InBackground | None = None) -> None:
        self._cache = cache
        self._in_background = in_background or ThreadPoolExecutor(THREADS, "prefetch").submit
        self._lock = threading.Lock()
        self._latest: dict[str, _Prefetch] = {}
        """By layer, oldest first."""

    def note_miss(self, source: ChunkSource, number: int) -> None:
        with self._lock:
            now, earlier = time.monotonic(), self._latest.get(source.name)
            if earlier and now - earlier.started_at < REPEAT_AFTER_S:
                return
            if earlier or len(self._latest) == MAX_LAYERS:
                self._latest.pop(source.name if earlier else next(iter(self._latest))).stopped = True
            prefetch = self._latest[source.name] = _Prefetch(now)
        self._start(self._plan, source, prefetch)

    def _plan(self, source: ChunkSource, prefetch: _Prefetch) -> None:
        trace = traces.decode(source.blob().read_trace() or "", source.chunk_count)
        wanted = trace[: self._cache.most_ahead(len(trace))]
        prefetch.runs.extend(traces.runs_of([number for number in wanted if not self._cache.has(source, number)]))
        for _ in range(min(len(prefetch.runs), THREADS_PER_LAYER)):
            self._start(self._fetch_runs, source, prefetch)

    def _fetch_runs(self, source: ChunkSource, prefetch: _Prefetch) -> None:
        while not prefetch.stopped:
            try:
                run = prefetch.runs.popleft()
            except IndexError:
                return
            self._cache.fetch_ahead(source, run)

    def _start(self, step: Callable[[ChunkSource, _Prefetch], None], source: ChunkSource, prefetch: _Prefetch) -> None:
        def attempt() -> None:
            try:
                if not prefetch.stopped:
                    step(source, prefetch)
            except Exception as error:
                prefetch.stopped, expected = True, isinstance(error, AgentenvError | ValueError)
                log.warning("cannot follow the trace of layer %s: %s", source.name, error, exc_info=not expected)

        try:
            self._in_background(attempt)
        except RuntimeError as error:  # the host has no thread to spare, which must not fail the guest's read
            log.warning("cannot follow the trace of layer %s: %s", source.name, error)
