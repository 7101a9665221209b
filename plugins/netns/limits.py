"""Host limits that the networking of many sandboxes runs into."""

from pathlib import Path

from pyroute2 import IPRoute

from agentenv_host.plugin.limits import files_check, setting_check, sysctl_check
from agentenv_host.plugin.provider import Check, Demand
from agentenv_plugins.netns.settings import NetnsSettings

FILES_PER_SANDBOX = 8
"""The namespace, three listeners, the recorder's socket, and one for each query in flight."""
CONNECTIONS_PER_SANDBOX = 256
"""Conntrack keeps a closed connection for two minutes, so this allows about two new ones a second."""

_CONNTRACK_MAX = "net.netfilter.nf_conntrack_max"
_ATF_PERM = 4


def network_checks(demand: Demand, settings: NetnsSettings) -> list[Check]:
    count, most = demand.sandboxes, settings.max_connections
    usual = min(CONNECTIONS_PER_SANDBOX, most)
    return [
        files_check(demand, "the network daemon", FILES_PER_SANDBOX),
        # The limit is per namespace, but every guest's connections also pass through the host's.
        sysctl_check(_CONNTRACK_MAX, usual * count, f"for {usual} connections a sandbox"),
        sysctl_check(_CONNTRACK_MAX, most * count, "for all to reach netns.max_connections at once", optional=True),
        # A sandbox's own three neighbour entries are permanent, and those do not count against the limit.
        setting_check(
            "net.ipv4.neigh.default.gc_thresh3",
            neighbour_limit(),
            _learned_neighbours() + count,
            "for each sandbox to have a peer on this host's own subnets",
            optional=True,
        ),
    ]


def neighbour_limit() -> int:
    """Read by netlink, since only the initial network namespace has the sysctl."""
    with IPRoute() as netlink:
        limits = [table.get("NDTA_THRESH3") for table in netlink.get_ntables() if table.get("NDTA_NAME") == "arp_cache"]
    return max(filter(None, limits), default=0)


def _learned_neighbours() -> int:
    _, *rows = Path("/proc/net/arp").read_text().splitlines()
    return sum(not int(row.split()[2], 16) & _ATF_PERM for row in rows)
