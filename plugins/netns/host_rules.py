"""Our rules on the host. They match links by the start of their names, so no sandbox changes them. No I/O."""

from collections.abc import Sequence

from agentenv_plugins.netns.statements import (
    ACCEPT,
    DROP,
    FILTER,
    IN,
    OUT,
    REFUSE,
    SOURCE_NAT,
    Json,
    Table,
    equal,
    tracked,
)

LINK_PREFIX = "ae-"
HOME_TABLE_PREFIX = "agentenv-"
GUARD = Table("agentenv")
"""Shared by the homes of a machine, as its forwarding switches are."""
GUARDED_LINKS = "links"

_REPLY = tracked("state", "established", "related")


def link_name(tag: str, slot: int) -> str:
    """Fifteen characters, which is all that the kernel allows."""
    return f"{LINK_PREFIX}{tag}{slot:04x}"


def home_table(tag: str) -> Table:
    return Table(HOME_TABLE_PREFIX + tag)


def ruleset(tag: str) -> list[Json]:
    table, ours = home_table(tag), f"{LINK_PREFIX}{tag}*"
    return [
        *table.deleted(),
        *table.created(),
        *table.refusal(),
        *table.hook("input", FILTER, [[equal(IN, ours), REFUSE]]),
        *table.hook(
            "forward",
            FILTER,
            [
                [equal(IN, ours), tracked("state", "invalid"), DROP],  # NAT would pass it by unchanged
                [equal(IN, ours), tracked("status", "dnat"), REFUSE],  # such as a port that Docker publishes
                [equal(OUT, ours), _REPLY, ACCEPT],
                [equal(OUT, ours), DROP],
            ],
        ),
        *table.hook("postrouting", SOURCE_NAT, [[equal(IN, ours), {"masquerade": None}]]),
    ]


def guard(links: Sequence[str]) -> list[Json]:
    """These links forward for our sake, so nobody may start a connection through them.

    What another firewall redirects passes, so that a Docker that starts after us still works.
    """
    arrived = equal(IN, f"@{GUARDED_LINKS}")
    return [
        *GUARD.created(),
        *GUARD.set(GUARDED_LINKS, links, type="ifname"),
        *GUARD.hook("forward", FILTER, []),
        {"flush": {"chain": GUARD.part("forward")}},
        *GUARD.appended("forward", [[_REPLY, ACCEPT], [tracked("status", "dnat"), ACCEPT], [arrived, DROP]]),
    ]


def passage(tag: str, table: Table, chain: str) -> list[Json]:
    """For the end of another firewall's chain. iptables must still be able to read it, so it matches only links."""
    rules = [[equal(side, f"{LINK_PREFIX}{tag}*"), ACCEPT] for side in (IN, OUT)]
    return table.appended(chain, rules, comment=home_table(tag).name)
