"""Limits the rate of uploads to the snapshot store, and lowers it while guests wait for remote layers."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

from agentenv_host.state.config import Config

BURST_S = 0.25
"""After a rest, this long's worth goes at once."""
CONTENDED_FOR_S = 2
"""After a guest's last fetch."""


class Throttle:
    """A token bucket that the threads of all uploads share."""

    def __init__(self, config: Config, last_fetch_at: Callable[[], float]) -> None:
        self._config = config
        self._last_fetch_at = last_fetch_at
        self._lock = threading.Lock()
        self._paid_until = 0.0

    def paced(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            with self._lock:
                now = time.monotonic()
                self._paid_until = max(self._paid_until, now - BURST_S) + len(chunk) / (self._mib_per_s() << 20)
                wait_s = self._paid_until - now
            if wait_s > 0:
                time.sleep(wait_s)
            yield chunk

    def _mib_per_s(self) -> int:
        settings = self._config.store
        if abs(time.time() - self._last_fetch_at()) < CONTENDED_FOR_S:
            return min(settings.upload_mib_per_s, settings.contended_upload_mib_per_s)
        return settings.upload_mib_per_s
