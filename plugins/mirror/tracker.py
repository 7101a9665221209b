"""Remembers which nodes have asked for a chunk, and tells the next one whom to ask. No I/O.

It only gives hints. If it is lost, stale or wrong, more nodes go to the origin, and nothing worse happens.
"""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

FAN_OUT = 4
"""How many nodes are sent to one holder first. The holders of a chunk so form a tree, and none serves the cluster."""
MAX_HOLDERS = 16
MAX_CHUNKS = 1 << 15


class Claim(NamedTuple):
    ticket: int
    """It rises with each claim. A holder keeps only later claims waiting, so no two nodes wait for each other."""
    holders: Sequence[Sequence[str]]
    """For each chunk, the nodes to ask, in order. None are named to its first reader."""


class Tracker:
    def __init__(self) -> None:
        self._ticket = 0
        self._chunks = OrderedDict[tuple[str, int], tuple[int, tuple[str, ...]]]()
        """Least recently claimed first: how many were sent to its first holder, and its holders, oldest first."""

    def claim(self, key: str, numbers: Sequence[int], node_id: str) -> Claim:
        """The node counts as a holder from now on, since it is about to fetch them."""
        self._ticket += 1
        return Claim(self._ticket, [self._claim((key, number), sys.intern(node_id)) for number in numbers])

    def _claim(self, chunk: tuple[str, int], node_id: str) -> list[str]:
        turns, known = self._chunks.pop(chunk, (0, ()))
        holders = [each for each in known if each != node_id]
        # The oldest may have evicted it long ago. The newest have it, or are fetching it.
        to_ask = list(dict.fromkeys(holders[:1] + holders[:-3:-1]))
        if holders and not (turns := (turns + 1) % FAN_OUT):
            del holders[0]
        if len(holders) == MAX_HOLDERS:
            del holders[-2]
        self._chunks[chunk] = turns, (*holders, node_id)
        if len(self._chunks) > MAX_CHUNKS:
            self._chunks.popitem(last=False)
        return to_ask
