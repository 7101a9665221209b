"""A trace lists the chunks of a layer that guests have read, earliest first. This is a stored format. No I/O.

Its text is `1:` and the chunks' numbers, with commas between. Whoever can write to a repository can write one, so it is
only ever a hint.
"""

import re
from collections.abc import Iterable, Sequence

MAX_CHUNKS = 1024
MAX_RUN_CHUNKS = 16
"""The most that one request spans."""
MAX_GAP_CHUNKS = 2
"""So many unwanted chunks cost less to download than another request does."""
_TEXT = re.compile(rf"1:((?:[0-9]{{1,9}},){{0,{MAX_CHUNKS - 1}}}[0-9]{{1,9}})")


def encode(numbers: Iterable[int]) -> str:
    return "1:" + ",".join(map(str, numbers))


def decode(text: str, chunk_count: int) -> list[int]:
    """An empty text is an empty trace. Raises ValueError."""
    if not text:
        return []
    if not (fields := _TEXT.fullmatch(text)):
        raise ValueError("it is malformed, too long, or from a newer version")
    numbers = list(dict.fromkeys(map(int, fields[1].split(","))))
    if max(numbers) >= chunk_count:
        raise ValueError("it names a chunk that the layer does not have")
    return numbers


def extended(trace: Sequence[int], numbers: Iterable[int]) -> list[int]:
    """A trace only grows, and only until it is full. That bounds how often all nodes together write it."""
    return list(dict.fromkeys([*trace, *numbers]))[:MAX_CHUNKS]


def runs_of(trace: Sequence[int]) -> list[list[int]]:
    """Joins neighbours into ascending runs, one for each request. The run that will be needed first comes first."""
    runs: list[list[int]] = []
    for number in sorted(trace):
        if runs and number - runs[-1][-1] <= MAX_GAP_CHUNKS + 1 and number - runs[-1][0] < MAX_RUN_CHUNKS:
            runs[-1].append(number)
        else:
            runs.append([number])
    place = {number: place for place, number in enumerate(trace)}
    return sorted(runs, key=lambda run: min(place[number] for number in run))
