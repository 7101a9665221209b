"""The end of what a process has printed. No I/O."""

import time
from collections import deque

from agentenv_host.plugin.supervisor import MAX_OUTPUT_LINES, Line

MAX_LINE_BYTES = 256


class Console:
    def __init__(self) -> None:
        self._lines = deque[Line](maxlen=MAX_OUTPUT_LINES)
        self._unfinished = b""
        self._last_at = 0.0

    def feed(self, output: bytes) -> None:
        *lines, rest = (self._unfinished + output).split(b"\n")
        self._unfinished = rest[:MAX_LINE_BYTES]
        for line in lines[-MAX_OUTPUT_LINES:]:
            self._last_at = max(time.time(), self._last_at + 2e-6)  # a reader asks for those after a time
            self._lines.append(Line(self._last_at, line[:MAX_LINE_BYTES].rstrip().decode(errors="replace")))

    def close(self) -> None:
        if self._unfinished:
            self.feed(b"\n")

    def lines(self) -> list[Line]:
        return list(self._lines)
