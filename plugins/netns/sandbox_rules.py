"""The firewall inside one sandbox's namespace. No I/O.

Every packet is filtered, in both directions, and not just the first of a connection. So a new policy also applies to
established connections.
"""

from collections.abc import Set
from ipaddress import IPv4Address

from agentenv_host.plugin.network import GATEWAY_ADDRESS, GUEST_ADDRESS, TAP, Diversion
from agentenv_plugins.netns.policy import Policy
from agentenv_plugins.netns.protocol import ALLOWED, DENIED, DIVERTED_PORT, DNS_PORT, LOG_GROUP, UPLINK, Assignment
from agentenv_plugins.netns.statements import (
    ACCEPT,
    DESTINATION,
    DESTINATION_NAT,
    DIALLED,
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
    SOURCE_PORT,
    Json,
    Rule,
    Table,
    equal,
    goto,
    jump,
    rate,
    tracked,
    unequal,
)

DNS_PACKETS_PER_S = 200
DNS_BURST_PACKETS = 500
DIVERTED_PER_S = 500
DIVERTED_BURST = 1000
LOGGED_PER_S = 50
LOGGED_BURST = 500
_TABLE = Table("sandbox")
_NO_TRACKING: Json = {"notrack": None}
_TCP, _NEW, _DIVERTED = equal(PROTOCOL, "tcp"), tracked("state", "new"), tracked("status", "dnat")
_FIRST_PACKET = equal({"&": [{"ct": {"key": "status"}}, "confirmed"]}, 0)
_RESET: Json = {"match": {"op": "in", "left": {"payload": {"protocol": "tcp", "field": "flags"}}, "right": "rst"}}
_ALLOW, _DENY = goto("allow"), goto("deny")
"""As ACCEPT and REFUSE, with an entry in the sandbox's record of connections."""


def ruleset(assignment: Assignment, policy: Policy, learned: Set[IPv4Address]) -> list[Json]:
    """`learned` are the addresses that allowed names have resolved to."""
    too_many: Json = {"ct count": {"val": assignment.max_connections, "inv": True}}
    too_fast = rate(DNS_PACKETS_PER_S, DNS_BURST_PACKETS, above=True)
    return [
        *_TABLE.deleted(),
        *_TABLE.created(),
        *_TABLE.ranges("closed", assignment.closed),
        *_TABLE.ranges("allowed", policy.allowed.ranges),
        *_TABLE.ranges("denied", policy.denied.ranges),
        *_TABLE.set("learned", _texts(learned), type="ipv4_addr"),
        *_TABLE.refusal(),
        *_TABLE.chain("allow", [[_FIRST_PACKET, *_logged(ALLOWED)], [ACCEPT]]),
        *_TABLE.chain("deny", [_logged(DENIED), [REFUSE]]),
        *_TABLE.chain("count", [[too_many, REFUSE]]),
        *_TABLE.chain("outbound", [[_NEW, jump("count")], *_outbound(policy, _ALLOW, _DENY)]),
        *_TABLE.chain(
            "inbound", [[_NEW, DROP], [tracked("state", "related"), ACCEPT], *_verdicts(SOURCE, ACCEPT, DROP)]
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
        # A diversion's rules go before the others of these three chains.
        *_TABLE.hook("output", RAW, []),
        *_TABLE.hook("input", FILTER, []),
        *_TABLE.hook("forward", FILTER, [[tracked("state", "invalid", "untracked"), DROP]]),  # these would bypass NAT
        *(_diverting(assignment.diversion, policy) if assignment.diversion else []),
        *_TABLE.appended("output", [[equal(SOURCE, GATEWAY_ADDRESS), _NO_TRACKING]]),
        *_TABLE.appended("input", [[unequal(IN, TAP), DROP], [equal(PORT, DNS_PORT), too_fast, DROP]]),
        *_TABLE.appended("forward", [[equal(IN, TAP), goto("outbound")], [goto("inbound")]]),
        *_TABLE.hook("postrouting", SOURCE_NAT, [[equal(OUT, UPLINK), {"snat": {"addr": str(assignment.address)}}]]),
    ]


def _diverting(diversion: Diversion, policy: Policy) -> list[Json]:
    """A connection that the policy denies is not diverted, and so is refused like any other."""
    divert = goto("divert")
    to_endpoints = [[equal(DESTINATION, str(e.address)), equal(PORT, e.port), divert] for e in diversion.endpoints]
    by_port = [[]] if diversion.all_ports else [[equal(PORT, port)] for port in diversion.ports]
    of_endpoints = [[equal(DIALLED, str(each.address)), ACCEPT] for each in diversion.endpoints]
    too_fast = rate(DIVERTED_PER_S, DIVERTED_BURST, above=True)
    return [
        *_TABLE.chain("divert", [_logged(ALLOWED), [_TCP, {"dnat": {"addr": GATEWAY_ADDRESS, "port": DIVERTED_PORT}}]]),
        *_TABLE.chain("divert_if_allowed", _outbound(policy, divert, ACCEPT)),
        *_TABLE.hook(
            "prerouting",
            DESTINATION_NAT,
            [
                [equal(IN, TAP), _TCP, *rule]
                for rule in (*to_endpoints, *([*match, goto("divert_if_allowed")] for match in by_port))
            ],
            name="diversion",
        ),
        *_TABLE.chain(
            "diverted",
            [[_NEW, too_fast, DROP], [_NEW, jump("count")], *of_endpoints, *_verdicts(DIALLED, ACCEPT, REFUSE)],
        ),
        *_TABLE.chain("replies", [[_TCP, _RESET, ACCEPT], *of_endpoints, *_verdicts(DIALLED, ACCEPT, DROP)]),
        # The receiver's own connections start in this namespace, so that the host's firewall sees them as the guest's.
        *_TABLE.hook(
            "output",
            FILTER,
            [[equal(OUT, UPLINK), equal(DESTINATION, "@closed"), DROP], [_DIVERTED, goto("replies")]],
            name="receiver",
        ),
        *_TABLE.appended("output", [[_TCP, equal(SOURCE_PORT, DIVERTED_PORT), ACCEPT], [equal(OUT, UPLINK), ACCEPT]]),
        *_TABLE.appended(
            "input",
            [
                [equal(IN, UPLINK), tracked("state", "established", "related"), ACCEPT],
                [equal(IN, TAP), _DIVERTED, goto("diverted")],
                [equal(IN, TAP), _TCP, equal(PORT, DIVERTED_PORT), REFUSE],
            ],
        ),
        # Such as those that were opened before there was a diversion.
        *_TABLE.appended("forward", [[equal(IN, TAP), _TCP, _DENY]] if diversion.all_ports else []),
    ]


def update_learned(before: Set[IPv4Address], after: Set[IPv4Address]) -> list[Json]:
    return [
        *_TABLE.elements("delete", "learned", _texts(before - after)),
        *_TABLE.elements("add", "learned", _texts(after - before)),
    ]


def _outbound(policy: Policy, approval: Json, denial: Json) -> list[Rule]:
    # Another resolver would answer for the names that ours refuses.
    other_resolvers: list[Rule] = [[equal(PROTOCOL, each), equal(PORT, DNS_PORT), denial] for each in ("tcp", "udp")]
    return [*_verdicts(DESTINATION, approval, denial), *(other_resolvers if policy.denied.names else []), [approval]]


def _verdicts(peer: Json, approval: Json, denial: Json) -> list[Rule]:
    return [
        [equal(peer, "@closed"), denial],
        [equal(peer, "@allowed"), approval],
        [equal(peer, "@learned"), approval],
        [equal(peer, "@denied"), denial],
    ]


def _logged(outcome: str) -> Rule:
    return [rate(LOGGED_PER_S, LOGGED_BURST, above=False), {"log": {"prefix": outcome, "group": LOG_GROUP}}]


def _texts(addresses: Set[IPv4Address]) -> list[str]:
    return [str(address) for address in sorted(addresses)]
