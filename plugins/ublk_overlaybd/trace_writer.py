"""Records which chunks of remote layers guests read, and adds them to the layers' traces."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.ublk_overlaybd import traces
from agentenv_plugins.ublk_overlaybd.chunk_source import ChunkSource

log = logging.getLogger(__name__)

ROUND_S = 3
MAX_LAYERS = 1024
"""Whose reads are recorded. The one that has gone longest without a miss is dropped."""


@dataclass
class _Recording:
    blob: Blob
    was_read: bytearray
    numbers: dict[int, None] = field(default_factory=dict)
    """In the order in which they were noticed."""
    seen_count: int = 0
    """How many there were in the last round."""
    written_count: int = 0
    given_up: bool = False

    def add(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if len(self.numbers) < traces.MAX_CHUNKS:
                self.numbers[number] = None


class TraceWriter:
    """Thread-safe. It writes only while the file `switch` exists, which the agent's settings decide."""

    def __init__(self, switch: Path) -> None:
        self._switch = switch
        self._lock = threading.Lock()
        self._recordings: dict[str, _Recording] = {}

    def note_miss(self, source: ChunkSource, number: int) -> None:
        blob = source.blob()
        with self._lock:
            recording = self._recordings.pop(source.name, None) or _Recording(blob, source.was_read)
            self._recordings[source.name] = recording
            recording.add([number])
            if len(self._recordings) > MAX_LAYERS:
                del self._recordings[next(iter(self._recordings))]

    def run_forever(self) -> None:
        while True:
            time.sleep(ROUND_S)
            self.write_settled()

    def write_settled(self) -> None:
        """One round. A layer's reads are written once a whole round has added none."""
        if not self._switch.exists():
            return
        with self._lock:
            recordings = [recording for recording in self._recordings.values() if not recording.given_up]
        for recording in recordings:
            # Chunks that came ahead of their reader caused no miss.
            flags = itertools.islice(re.finditer(b"\x01", recording.was_read), traces.MAX_CHUNKS)
            hits = [flag.start() for flag in flags]
            with self._lock:
                recording.add(hits)
                numbers = list(recording.numbers)
            if recording.written_count < len(numbers) == recording.seen_count:
                self._write(recording, numbers)
            recording.seen_count = len(numbers)

    def _write(self, recording: _Recording, numbers: list[int]) -> None:
        """Of two nodes that write at once, one loses its additions. A later run misses those chunks and adds them."""
        blob = recording.blob
        try:
            if (text := blob.read_trace()) is None:
                recording.given_up = True
                return
            known = traces.decode(text, len(recording.was_read))
            if (trace := traces.extended(known, numbers)) != known:
                blob.write_trace(traces.encode(trace))
            recording.written_count = len(numbers)
        except Exception as error:
            recording.given_up, expected = True, isinstance(error, AgentenvError | ValueError)
            log.warning("cannot write the trace of the layer %s: %s", blob.digest, error, exc_info=not expected)
