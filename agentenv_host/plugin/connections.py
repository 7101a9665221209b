"""The bounded record of where a guest has connected, and what it was denied. No I/O."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from agentenv_host.plugin.stored import Stored

MAX_ENTRIES = 128
"""Allowed and denied ones are counted apart, so that neither kind can crowd out the other."""


@dataclass(frozen=True, slots=True)
class Attempts:
    """All that had one destination and one outcome."""

    allowed: bool
    protocol: str
    """tcp, udp, icmp or a protocol's number; or dns, for a name that was not resolved."""
    address: str | None
    port: int | None
    name: str | None
    count: int
    first_at: float
    last_at: float


class ConnectionLog(Stored):
    format: Literal[1] = 1
    entries: tuple[Attempts, ...] = ()
    omitted: int = 0
    """Attempts at further destinations, once there was no room."""

    def plus(self, later: Iterable[Attempts], omitted: int = 0) -> Self:
        merged: dict[object, Attempts] = {}
        sizes = Counter[bool]()
        for each in (*self.entries, *later):
            if known := merged.get(key := (each.allowed, each.protocol, each.address, each.port, each.name)):
                merged[key] = replace(known, count=known.count + each.count, last_at=each.last_at)
            elif sizes[each.allowed] < MAX_ENTRIES:
                merged[key] = each
                sizes[each.allowed] += 1
            else:
                omitted += each.count
        return self.model_copy(update={"entries": tuple(merged.values()), "omitted": self.omitted + omitted})
