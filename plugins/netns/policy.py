"""Evaluates an egress policy for addresses and domain names. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network, collapse_addresses
from typing import Self

import dns.name

from agentenv_host.plugin.network import EgressPolicy, parse_destination

EVERYWHERE = IPv4Network("0.0.0.0/0")


@dataclass(frozen=True)
class Destinations:
    ranges: tuple[IPv4Network, ...]
    names: frozenset[dns.name.Name]

    @classmethod
    def of(cls, entries: Iterable[str]) -> Self:
        parsed = [parse_destination(entry) for entry in entries]
        return cls(
            tuple(collapse_addresses(each for each in parsed if isinstance(each, IPv4Network))),
            frozenset(dns.name.from_text(each) for each in parsed if isinstance(each, str)),
        )

    def has(self, name: dns.name.Name) -> bool:
        """Compares labels, since a label in a query may hold any byte, even a dot."""
        wildcards = (dns.name.Name((b"*", *name.labels[depth:])) for depth in range(1, len(name)))
        return name in self.names or any(wildcard in self.names for wildcard in wildcards)


@dataclass(frozen=True)
class Policy:
    allowed: Destinations
    denied: Destinations

    @classmethod
    def of(cls, egress: EgressPolicy) -> Self:
        denied = egress.deny if egress.internet_access else (*egress.deny, str(EVERYWHERE))
        return cls(Destinations.of(egress.allow), Destinations.of(denied))

    def resolves(self, name: dns.name.Name) -> bool:
        """Whether to resolve the name. A DNS query can carry data out, so denying all addresses denies all names."""
        if self.allowed.has(name) or EVERYWHERE in self.allowed.ranges:
            return True
        return not (self.denied.has(name) or EVERYWHERE in self.denied.ranges)
