"""The nonces of the calls that this node has accepted, so that it accepts none twice, even across a restart."""

import time
from pathlib import Path

from agentenv_host.plugin.errors import UnauthorizedError, host_failure

MAX_CLOCK_SKEW_S = 120
_MINUTE_MS = 60_000


class Nonces:
    """`folder` is on a tmpfs, so a write never waits. It has a file for each minute in which calls were signed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with host_failure("read the nonces of calls between nodes"):
            folder.mkdir(parents=True, exist_ok=True)
            if not ((since := folder / "since").exists() and since.read_text()):
                since.write_text(str(int(time.time() * 1000)))
            self._since_ms = int(since.read_text())
            self._seen = {int(path.name): set(path.read_text().split()) for path in folder.glob("[0-9]*")}

    def use(self, nonce: str, at_ms: int) -> None:
        now_ms, minute = time.time() * 1000, at_ms // _MINUTE_MS
        if abs(now_ms - at_ms) > MAX_CLOCK_SKEW_S * 1000:
            raise UnauthorizedError(f"its time is {abs(now_ms - at_ms) / 1000:.0f} s from this node's")
        if at_ms < self._since_ms <= now_ms:  # unless this clock has been set back since
            raise UnauthorizedError("it was signed before this node started")
        if nonce in self._seen.setdefault(minute, set()):
            raise UnauthorizedError("it has been received before")
        self._seen[minute].add(nonce)
        with host_failure("note the nonce of a call between nodes"):
            with (self._folder / str(minute)).open("a") as file:
                file.write(f"{nonce}\n")
            for old in [each for each in self._seen if (each + 1) * _MINUTE_MS < now_ms - MAX_CLOCK_SKEW_S * 1000]:
                del self._seen[old]
                (self._folder / str(old)).unlink(missing_ok=True)
