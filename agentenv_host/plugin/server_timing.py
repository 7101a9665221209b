"""The header in which a reply says where its time went."""

import re
from collections.abc import Mapping

HEADER = "Server-Timing"
TOTAL = "total"
"""From the parsing of the request to its reply."""


def encode(durations_s: Mapping[str, float]) -> str:
    return ", ".join(f"{name};dur={seconds * 1000:.3f}" for name, seconds in durations_s.items())


def milliseconds_in(header: str) -> dict[str, float]:
    return {name: float(duration) for name, duration in re.findall(r"(\w+);dur=(\d+(?:\.\d+)?)", header)}
