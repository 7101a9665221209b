"""Consistent hashing: which node tracks the readers of a span of a layer. Every node must hash alike. No I/O."""

import bisect
import hashlib
from collections.abc import Collection, Iterator

SPAN_CHUNKS = 16
"""So many neighbours have one tracker, so that a sequential reader seldom needs two for a fetch."""
POINTS_PER_NODE = 16


class Ring:
    def __init__(self, node_ids: Collection[str]) -> None:
        self._points = sorted((_hash(f"{each} {turn}"), each) for each in node_ids for turn in range(POINTS_PER_NODE))

    def trackers(self, key: str, span: int) -> Iterator[str]:
        """Each node once, best first. So all nodes that find one down turn to the same next."""
        start, seen = bisect.bisect(self._points, (_hash(f"{key} {span}"), "")), set()
        for place in range(start, start + len(self._points)):
            if (node_id := self._points[place % len(self._points)][1]) not in seen:
                seen.add(node_id)
                yield node_id


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]
