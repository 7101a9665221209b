"""Which peers are not asked for a while, because they have failed. No I/O."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

FIRST_SKIP_S, LONGEST_SKIP_S = 15, 600
SILENT_IN_A_ROW = 3
"""After so many different peers, it is more likely this node that is cut off, as by a firewall, and all are skipped."""


@dataclass
class _Backoff:
    until: float = 0
    next_s: float = FIRST_SKIP_S

    def extend(self, now: float) -> None:
        if now >= self.until:  # requests that fail together count once
            self.until, self.next_s = now + self.next_s, min(2 * self.next_s, LONGEST_SKIP_S)


class Health:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._peers: dict[str, _Backoff] = {}
        self._all = _Backoff()
        self._silent: set[str] = set()

    def is_skipped(self, node_id: str) -> bool:
        return self._clock() < max(self._all.until, self._peers.get(node_id, self._all).until)

    def note_answer(self, node_id: str) -> None:
        self._silent.clear()
        self._all = _Backoff()
        if not self.is_skipped(node_id):  # a late answer does not clear a peer that has since sent a wrong chunk
            self._peers.pop(node_id, None)

    def note_failure(self, node_id: str, *, was_silent: bool) -> None:
        self._peers.setdefault(node_id, _Backoff()).extend(self._clock())
        if was_silent:
            self._silent.add(node_id)
            if len(self._silent) >= SILENT_IN_A_ROW:
                self._all.extend(self._clock())

    def note_wrong_chunk(self, node_id: str) -> None:
        self._peers[node_id] = _Backoff(self._clock() + LONGEST_SKIP_S, LONGEST_SKIP_S)

    def keep_only(self, node_ids: Collection[str]) -> None:
        self._peers = {node_id: backoff for node_id, backoff in self._peers.items() if node_id in node_ids}
        self._silent = {node_id for node_id in self._silent if node_id in node_ids}
