"""What a start costs systemd and the host's services, on the production stack."""

import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from agentenv_host.plugin.server_timing import milliseconds_in
from benchmarks.rows import Row
from tests.hosts.release import released_host

CYCLES, STARTS = 20, 7
FEW, MANY = 10, 500

_CPU_US = "cd /sys/fs/cgroup; grep usage_usec init.scope/cpu.stat system.slice/*/cpu.stat"
"""Of PID 1 and every service: the agent and its daemons, D-Bus, the journal and udev. VMs are in another slice."""
_NOT_COUNTED = "lab-commands.service"


def _cycle(host):
    """Returns the phases of its create."""
    reply = host.api("POST", "/sandboxes", {"templateID": "base"}).raise_for_status()
    host.api("DELETE", f"/sandboxes/{reply.json()['sandboxID']}").raise_for_status()
    return milliseconds_in(reply.headers["Server-Timing"])


def _wait_for_the_pool(host):
    """Asks seldom, since answering is part of what is measured."""
    time.sleep(0.2 * host.scale)
    while host.node()["pool"]["busy"]:
        time.sleep(0.2 * host.scale)


def _cpu_of_a_cycle_ms(host, side):
    readings = []
    for count in (5, CYCLES):
        for _ in range(count):
            _cycle(host)
        _wait_for_the_pool(host)
        found = re.findall(r"([^/\n]+)/cpu.stat:usage_usec (\d+)", host.sh(_CPU_US))
        readings.append(Counter({unit: int(us) / CYCLES / 1000 for unit, us in found if unit != _NOT_COUNTED}))
    spent_ms = readings[1] - readings[0]
    for unit, each_ms in spent_ms.most_common():
        print(f"{side}: {each_ms:6.1f} ms a cycle in {unit}", file=sys.stderr)
    return spent_ms.total()


def _unit_start_ms(host, slots):
    """With that many spare slots, each with its network and device, and no VMM waiting."""
    host.pool = {"slots": slots, "vmms": 0, "loaded": 0}
    host.reload()
    times = []
    for _ in range(1 + STARTS):
        times.append(_cycle(host)["vmm"])
        _wait_for_the_pool(host)
    assert host.node()["pool"]["slots"] >= slots
    return median(times[1:])


def measure(host):
    assert host.production, "this benchmark needs --stack production"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, released_host(host, Path(folder)) as released:
        baseline = _cpu_of_a_cycle_ms(released.host, "release")
    with host.pool_of(1, vmms=1, loaded=1):  # as the release has
        yield Row("CPU of systemd and all services for a cycle", _cpu_of_a_cycle_ms(host, "ours"), baseline, 0.33)
        among_few = _unit_start_ms(host, FEW)
        yield Row(
            f"a unit's start and load with {MANY} slots, against {FEW}", _unit_start_ms(host, MANY), among_few, 1.15
        )
