"""What many sandboxes' networks need of the host."""

from pathlib import Path

from pyroute2 import IPRoute

from agentenv_host.plugin.limits import files_check, setting_check, sysctl_check
from agentenv_host.plugin.provider import Check, Demand
from agentenv_plugins.netns.settings import NetnsSettings

FILES_PER_SANDBOX = 8
"""Its resolver's two listeners, and a socket for each query under way."""
CONNECTIONS_PER_SANDBOX = 256
"""A closed one is tracked for two more minutes, so this is about two new ones a second."""

_CONNTRACK_MAX = "net.netfilter.nf_conntrack_max"
_ATF_PERM = 4


def network_checks(demand: Demand, settings: NetnsSettings) -> list[Check]:
    count, most = demand.sandboxes, settings.max_connections
    usual = min(CONNECTIONS_PER_SANDBOX, most)
    return [
        files_check(demand, "the network daemon", FILES_PER_SANDBOX),
        # The kernel counts for each namespace apart, and every guest's connections pass through the host's.
        sysctl_check(_CONNTRACK_MAX, usual * count, f"for {usual} connections a sandbox"),
        sysctl_check(_CONNTRACK_MAX, most * count, "for all to reach netns.max_connections at once", optional=True),
        # A sandbox's own three neighbours are permanent, and the kernel holds only the others to its limit.
        setting_check(
            "net.ipv4.neigh.default.gc_thresh3",
            neighbour_limit(),
            _learned_neighbours() + count,
            "for each sandbox to have a peer on this host's own subnets",
            optional=True,
        ),
    ]


def neighbour_limit() -> int:
    """By netlink, since only the first network namespace has the sysctl."""
    with IPRoute() as netlink:
        limits = [table.get("NDTA_THRESH3") for table in netlink.get_ntables() if table.get("NDTA_NAME") == "arp_cache"]
    return max(filter(None, limits), default=0)


def _learned_neighbours() -> int:
    _, *rows = Path("/proc/net/arp").read_text().splitlines()
    return sum(not int(row.split()[2], 16) & _ATF_PERM for row in rows)
