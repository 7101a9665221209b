"""Builders for nftables rules and commands, in libnftables' JSON. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, collapse_addresses

Json = Mapping[str, object]
Rule = Sequence[Json]

IN: Json = {"meta": {"key": "iifname"}}
OUT: Json = {"meta": {"key": "oifname"}}
PROTOCOL: Json = {"meta": {"key": "l4proto"}}
SOURCE: Json = {"payload": {"protocol": "ip", "field": "saddr"}}
DESTINATION: Json = {"payload": {"protocol": "ip", "field": "daddr"}}
PORT: Json = {"payload": {"protocol": "th", "field": "dport"}}
SOURCE_PORT: Json = {"payload": {"protocol": "th", "field": "sport"}}
DIALLED: Json = {"ct": {"key": "ip daddr", "dir": "original"}}
"""A connection's destination before any NAT."""

ACCEPT: Json = {"accept": None}
DROP: Json = {"drop": None}
REFUSE: Json = {"goto": {"target": "refuse"}}
"""Needs `Table.refusal` in the same table."""

RAW, DESTINATION_NAT, FILTER, SOURCE_NAT = -300, -100, 0, 100


def equal(left: Json, right: object) -> Json:
    """`right` may name a set as "@name", and a link's name may end in "*"."""
    return {"match": {"op": "==", "left": left, "right": right}}


def unequal(left: Json, right: object) -> Json:
    return {"match": {"op": "!=", "left": left, "right": right}}


def goto(chain: str) -> Json:
    return {"goto": {"target": chain}}


def jump(chain: str) -> Json:
    return {"jump": {"target": chain}}


def rate(per_s: int, burst: int, *, above: bool) -> Json:
    return {"limit": {"rate": per_s, "burst": burst, "per": "second", "inv": above}}


def tracked(key: str, *flags: str) -> Json:
    """Matches if the conntrack "state" or "status" has any of the flags."""
    return {"match": {"op": "in", "left": {"ct": {"key": key}}, "right": list(flags)}}


@dataclass(frozen=True)
class Table:
    """Each method returns commands."""

    name: str
    family: str = "ip"

    def created(self) -> list[Json]:
        return [{"add": {"table": {"family": self.family, "name": self.name}}}]

    def deleted(self) -> list[Json]:
        """Adds the table first, so that deleting a missing one is no error."""
        return [*self.created(), {"delete": {"table": {"family": self.family, "name": self.name}}}]

    def part(self, name: str) -> dict[str, object]:
        return {"family": self.family, "table": self.name, "name": name}

    def chain(self, name: str, rules: Iterable[Rule], **properties: object) -> list[Json]:
        return [{"add": {"chain": self.part(name) | properties}}, *self.appended(name, rules)]

    def hook(self, hook: str, priority: int, rules: Iterable[Rule], name: str | None = None) -> list[Json]:
        kind = "nat" if priority in (DESTINATION_NAT, SOURCE_NAT) else "filter"
        return self.chain(name or hook, rules, type=kind, hook=hook, prio=priority, policy="accept")

    def appended(self, chain: str, rules: Iterable[Rule], **properties: object) -> list[Json]:
        place = {"family": self.family, "table": self.name, "chain": chain}
        return [{"add": {"rule": {**place, "expr": list(rule), **properties}}} for rule in rules]

    def refusal(self) -> list[Json]:
        """A chain that rejects rather than drops, so that a program fails at once instead of timing out."""
        reset: Rule = [equal(PROTOCOL, "tcp"), {"reject": {"type": "tcp reset"}}]
        return self.chain("refuse", [reset, [{"reject": {"type": "icmp", "expr": "admin-prohibited"}}]])

    def ranges(self, name: str, ranges: Iterable[IPv4Network]) -> list[Json]:
        """An interval set. Overlapping ranges are merged, since the kernel refuses them."""
        prefixes = [
            {"prefix": {"addr": str(each.network_address), "len": each.prefixlen}}
            for each in collapse_addresses(ranges)
        ]
        return self.set(name, prefixes, type="ipv4_addr", flags=["interval"])

    def set(self, name: str, elements: Sequence[object], **properties: object) -> list[Json]:
        return [{"add": {"set": self.part(name) | properties}}, *self.elements("add", name, elements)]

    def elements(self, verb: str, name: str, elements: Sequence[object]) -> list[Json]:
        return [{verb: {"element": self.part(name) | {"elem": elements}}}] if elements else []
