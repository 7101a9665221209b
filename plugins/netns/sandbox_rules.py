"""The firewall inside one sandbox's namespace. No I/O.

Every packet is filtered, in both directions, and not just the first of a connection. So a new policy also applies to
established connections.
"""

from collections.abc import Set
from ipaddress import IPv4Address

from agentenv_host.plugin.network import GATEWAY_ADDRESS, GUEST_ADDRESS, TAP
from agentenv_plugins.netns.policy import Policy
from agentenv_plugins.netns.protocol import DNS_PORT, UPLINK, Assignment
from agentenv_plugins.netns.statements import (
    ACCEPT,
    DESTINATION,
    DROP,
    FILTER,
    IN,
    OUT,
    PORT,
    PROTOCOL,
    RAW,
    REFUSE,
    SOURCE,
    SOURCE_NAT,
    Json,
    Rule,
    Table,
    equal,
    tracked,
    unequal,
)

DNS_PACKETS_PER_S = 200
DNS_BURST_PACKETS = 500
_TABLE = Table("sandbox")
_NO_TRACKING: Json = {"notrack": None}


def ruleset(assignment: Assignment, policy: Policy, learned: Set[IPv4Address]) -> list[Json]:
    """`learned` are the addresses that allowed names have resolved to."""
    too_many: Rule = [tracked("state", "new"), {"ct count": {"val": assignment.max_connections, "inv": True}}, REFUSE]
    too_fast: Json = {"limit": {"rate": DNS_PACKETS_PER_S, "burst": DNS_BURST_PACKETS, "per": "second", "inv": True}}
    # Another resolver would answer for the names that ours refuses.
    other_resolvers: list[Rule] = [[equal(PROTOCOL, each), equal(PORT, DNS_PORT), REFUSE] for each in ("tcp", "udp")]
    return [
        *_TABLE.deleted(),
        *_TABLE.created(),
        *_TABLE.ranges("closed", assignment.closed),
        *_TABLE.ranges("allowed", policy.allowed.ranges),
        *_TABLE.ranges("denied", policy.denied.ranges),
        *_TABLE.set("learned", _texts(learned), type="ipv4_addr"),
        *_TABLE.refusal(),
        *_TABLE.chain(
            "outbound", [too_many, *_verdicts(DESTINATION, REFUSE), *(other_resolvers if policy.denied.names else [])]
        ),
        *_TABLE.chain(
            "inbound",
            [[tracked("state", "new"), DROP], [tracked("state", "related"), ACCEPT], *_verdicts(SOURCE, DROP)],
        ),
        *_TABLE.hook(
            "prerouting",
            RAW,
            [
                [equal(IN, TAP), unequal(SOURCE, GUEST_ADDRESS), DROP],
                # The agent's connections must work however many the guest has opened.
                [equal(IN, TAP), equal(DESTINATION, GATEWAY_ADDRESS), _NO_TRACKING],
            ],
        ),
        *_TABLE.hook("output", RAW, [[equal(SOURCE, GATEWAY_ADDRESS), _NO_TRACKING]]),
        *_TABLE.hook("input", FILTER, [[unequal(IN, TAP), DROP], [equal(PORT, DNS_PORT), too_fast, DROP]]),
        *_TABLE.hook(
            "forward",
            FILTER,
            [
                [tracked("state", "invalid", "untracked"), DROP],  # these would bypass NAT
                [equal(IN, TAP), {"goto": {"target": "outbound"}}],
                [{"goto": {"target": "inbound"}}],
            ],
        ),
        *_TABLE.hook("postrouting", SOURCE_NAT, [[equal(OUT, UPLINK), {"snat": {"addr": str(assignment.address)}}]]),
    ]


def update_learned(before: Set[IPv4Address], after: Set[IPv4Address]) -> list[Json]:
    return [
        *_TABLE.elements("delete", "learned", _texts(before - after)),
        *_TABLE.elements("add", "learned", _texts(after - before)),
    ]


def _verdicts(peer: Json, denial: Json) -> list[Rule]:
    return [
        [equal(peer, "@closed"), denial],
        [equal(peer, "@allowed"), ACCEPT],
        [equal(peer, "@learned"), ACCEPT],
        [equal(peer, "@denied"), denial],
    ]


def _texts(addresses: Set[IPv4Address]) -> list[str]:
    return [str(address) for address in sorted(addresses)]
