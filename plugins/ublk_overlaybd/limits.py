"""Host limits that the disks of many sandboxes run into."""

from pathlib import Path

from agentenv_host.plugin import linux
from agentenv_host.plugin.limits import files_check, sysctl_check
from agentenv_host.plugin.provider import Check, Demand

UBLKS_MAX = Path("/sys/module/ublk_drv/parameters/ublks_max")
FILES_PER_SANDBOX = 40
"""Descriptors: three for an upper layer, one for a ublk device, and briefly four for a capture.

The rest are for sealed layers, of which compaction leaves a disk and a memory image 16 each.
"""
MAPPINGS_PER_SANDBOX = 4
"""Its ublk queue, and the indexes that are too large for the heap."""
OWN_MAPPINGS = 4096
SHARED_DEVICES = 32
"""Tools drives and other read-only disks, including idle ones that are kept for reuse."""


def server_checks(demand: Demand) -> list[Check]:
    mappings = OWN_MAPPINGS + MAPPINGS_PER_SANDBOX * demand.sandboxes
    return [
        files_check(demand, "the block server", FILES_PER_SANDBOX),
        sysctl_check("vm.max_map_count", mappings, "for the block server"),
    ]


def device_check(demand: Demand) -> Check:
    needed, limit = demand.sandboxes + SHARED_DEVICES, int(UBLKS_MAX.read_text())
    fix = f"echo {needed} > {UBLKS_MAX}, and put 'options ublk_drv ublks_max={needed}' in /etc/modprobe.d/local.conf"
    if linux.kernel_version() >= (6, 15):
        return Check(f"{needed} ublk devices; this kernel does not hold root to ublks_max", True, fix)
    return Check(f"ublks_max of {needed}, for a device each and the shared ones; it is {limit}", needed <= limit, fix)
