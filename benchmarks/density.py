"""Promised RAM over the host memory that it takes, for sandboxes that have worked and now wait."""

import os
import sys
import time

from e2b import Sandbox

from benchmarks.rows import Row
from tests.hosts.memory import MIB, Memory
from tests.scenarios.shell import at_once, run

COUNT, SIZE_MIB = 24, 1024
TARGET, WITHIN_S, POLL_S = 12, 120, 5
CONTROL_MIB = 200

WORK = """
    set -e
    test "$(find /usr -type f -size +64k | sort | xargs cat 2>/dev/null | head -c 100M | wc -c)" = 104857600
    head -c 50M /dev/urandom | tee data | cksum >sum
    python3 -IS -c 'b"x" * (300 << 20)'
"""
VERIFY = "cksum <data | cmp - sum"


def _row(name, ours, baseline, **more):
    return Row(name, ours / MIB, baseline / MIB, unit="MiB", **more)


def create(host, template="base", size_mib=SIZE_MIB):
    body = {"templateID": template, "memoryMB": size_mib, "timeout": 7200}
    sandbox_id = host.api("POST", "/sandboxes", body).raise_for_status().json()["sandboxID"]
    return Sandbox.connect(sandbox_id, timeout=7200, **host.sdk_options())


def work_and_wait(host, sandboxes, work=WORK, control=None):
    """Every reading taken within the time, by when it ended. Each also has the cache of `control`, an idle file."""
    at_once(lambda sandbox: run(sandbox, work), sandboxes)
    idle_at, readings = time.monotonic(), {}
    if control:
        with control.open("wb") as file:
            file.write(os.urandom(CONTROL_MIB * MIB))
            os.fsync(file.fileno())
    while True:
        reading, waited_s = Memory.of(host, *filter(None, [control])), time.monotonic() - idle_at
        if waited_s > WITHIN_S:
            break
        readings[waited_s] = reading
        parts = {part: reading.in_vmms(part) for part in ("guest", "tables")} | {"daemons": reading.daemons}
        print(f"{waited_s:3.0f} s:", {name: n >> 20 for name, n in (parts | reading.cache).items()}, file=sys.stderr)
        time.sleep(POLL_S)
    assert len(reading.vmms) == host.node()["sandboxCount"] == len(sandboxes), "all still run, and none is hibernated"
    return readings


def _with_reclaim(host):
    promised, sandboxes = COUNT * SIZE_MIB * MIB, [create(host) for _ in range(COUNT)]
    time.sleep(60)
    fresh = max(vmm["guest"] for vmm in Memory.of(host).vmms)

    readings = work_and_wait(host, sandboxes, control=host.folder / "control")
    last, emulator = readings[max(readings)], readings[max(readings)].in_vmms("emulator")
    rows = [
        _row("promised, over host memory", promised, last.total, target=TARGET, higher_is_better=True),
        _row("the same, with the emulators' own memory", promised, last.total + emulator),
        _row("the emulators' own memory, over the rest", emulator, last.total),
        _row("an idle control file's cache, over its size", last.others[0], CONTROL_MIB * MIB),
        _row("private pages of the largest fresh clone, over 8 MiB", fresh, 8 * MIB, target=1),
    ]
    if met := [waited_s for waited_s, reading in readings.items() if promised >= TARGET * reading.total]:
        rows.insert(1, Row(f"time to reach {TARGET}, over the time allowed", met[0], WITHIN_S, 1, "s"))

    at_once(lambda sandbox: run(sandbox, f"{VERIFY} && ({WORK}) && {VERIFY}"), sandboxes)
    assert {run(sandbox, "grep oom_kill /proc/vmstat") for sandbox in sandboxes} == {"oom_kill 0\n"}
    return rows


def _without_reclaim(host):
    with host.configured(balloon={"enabled": False}):
        readings = work_and_wait(host, [create(host) for _ in range(COUNT)])
        host.clear()
    last = readings[max(readings)]
    return [_row("promised, over host memory, with no balloon", COUNT * SIZE_MIB * MIB, last.total)]


def measure(host):
    rows = []
    host.agentenv("template", "prepare", "--own-capture", "--memory-mib", str(SIZE_MIB))
    for part in (_with_reclaim, _without_reclaim):
        rows += part(host)
        host.clear()
    return rows
