"""What Firecracker's VMs need of the host. Each is a process, so their number does not matter."""

import math
import mmap

from agentenv_host.plugin.limits import sysctl_check
from agentenv_host.plugin.provider import Check, Demand

MAPPINGS_PER_PAGE = 2
"""A restored VM gives a page up by mapping another over it, which splits a mapping in three."""
BALLOON_SHARE = 0.75
"""Of vm.max_map_count. To run out is fatal, so the rest is left for free page reporting."""


def mappings_check(demand: Demand) -> Check:
    pages = (demand.memory_mib << 20) // mmap.PAGESIZE
    purpose = f"for a balloon to take all of {demand.memory_mib} MiB at once"
    return sysctl_check(
        "vm.max_map_count", math.ceil(pages * MAPPINGS_PER_PAGE / BALLOON_SHARE), purpose, optional=True
    )
