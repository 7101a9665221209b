"""A create, timed at the client, beside the same VMM restoring the same snapshot with no agent."""

import time
from statistics import median

from benchmarks.bare import bare_vmm, settle
from benchmarks.rows import Row, timed

_CPU_MS = "import sys, time; print(sum(time.clock_gettime(~int(pid) << 3 | 2) for pid in sys.argv[1:]) * 1000)"
_CPU_BATCH = 5


def _cpu_ms(host, pids):
    return float(host.run("python3", "-IS", "-c", _CPU_MS, *pids))


def _cpu_of_a_round(host, pids):
    """Of a create and a kill, with the refill, the clearing and the collector's pass that follow."""
    settle(host)
    before = _cpu_ms(host, pids)
    for _ in range(_CPU_BATCH):
        host.create().kill()
    time.sleep(host.scale)
    spent_ms = _cpu_ms(host, pids) - before
    assert not host.node()["pool"]["busy"]
    return spent_ms / _CPU_BATCH


def measure(host):
    ours, bare, our_cpu = [], [], []
    pids = host.agent_pid(), host.pid_of(host.block_server_unit)
    with bare_vmm(host) as vmm:
        for number in range(1 + (10 if host.emulated_twice else 50)):
            settle(host)
            elapsed, sandbox = timed(host.create)
            ours.append(elapsed)
            sandbox.kill()
            bare.append(vmm.order("restore", 1))
            if number % _CPU_BATCH == 1:
                our_cpu.append(_cpu_of_a_round(host, pids))
    del ours[0], bare[0]  # the first of each fills the page cache
    name, target = ("create, VMM started ahead", 1.0) if host.node()["pool"]["vmms"] else ("create", 1.15)
    return [
        Row(name, median(ours), median(each["ms"] for each in bare), target),
        Row("CPU of create and kill, against the VMM's", median(our_cpu), median(each["cpu_ms"] for each in bare), 1.0),
    ]
