"""Host limits that Firecracker VMs run into. Each VM is a process, so their number does not matter."""

import math
import mmap

from agentenv_host.plugin.limits import sysctl_check
from agentenv_host.plugin.provider import Check, Demand

MAPPINGS_PER_PAGE = 2
"""A restored VM frees a ballooned page by mapping another over it, which splits one mapping into three."""
BALLOON_SHARE = 0.75
"""The share of vm.max_map_count that the balloon may use. Running out is fatal; the rest is for free page reporting."""


def mappings_check(demand: Demand) -> Check:
    pages = (demand.memory_mib << 20) // mmap.PAGESIZE
    purpose = f"for a balloon to take all of {demand.memory_mib} MiB at once"
    return sysctl_check(
        "vm.max_map_count", math.ceil(pages * MAPPINGS_PER_PAGE / BALLOON_SHARE), purpose, optional=True
    )
