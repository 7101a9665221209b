"""How long a capture freezes its guest, and that neither unflushed writes nor a long history make that slow."""

from statistics import median

from agentenv_host.plugin.server_timing import milliseconds_in
from benchmarks.rows import Row, timed
from tests.hosts.keeper import Keeper
from tests.scenarios.shell import run

_TIME_A_FLUSH = """
import os, sys, time
with open(sys.argv[1], "wb", buffering=0) as file:
    os.unlink(file.name)
    data, started = os.urandom(1 << 20), time.perf_counter()
    for _ in range(int(sys.argv[2])):
        file.write(data)
    written = time.perf_counter()
    os.fsync(file.fileno())
    print((written - started) * 1000, (time.perf_counter() - written) * 1000)
"""


def _write_and_flush(host, mib):
    """The milliseconds of each."""
    return [float(ms) for ms in host.run("python3", "-c", _TIME_A_FLUSH, host.home / "flushed", mib).split()]


def _capture(host, sandbox):
    """The freeze, as the agent reports it, and the time to the reply."""
    elapsed, reply = timed(lambda: host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots"))
    return milliseconds_in(reply.raise_for_status().headers["Server-Timing"])["freeze"], elapsed


def dirty_memory(host):
    mib, freezes, writes = 32 if host.emulated_twice else 256, [], []
    for _ in range(5):
        with host.create() as sandbox:
            fill = f"mount -t tmpfs -o size={mib}m dirty /mnt && yes $RANDOM | head -c {mib}M >/mnt/pages"
            run(sandbox, fill, user="root")
            freezes.append(_capture(host, sandbox)[0])
        host.clear()
        host.run("sync")
        writes.append(sum(_write_and_flush(host, mib)))
    return [Row(f"freeze with {mib} MiB of dirty memory, against writing it", median(freezes), median(writes), 1.5)]


def unflushed_writes(host):
    mib = 128 if host.emulated_twice else 1024
    captures, flushes = {0: [], mib: []}, []
    for _ in range(5):
        for written in captures:
            with host.create() as sandbox:
                # Otherwise ext4's own commits would flush most of it before the capture.
                write = f"dd if=/dev/zero of=/big bs=1M count={written} oflag=direct"
                run(sandbox, f"mount -o remount,commit=3600 / && sync && {write}", user="root")
                captures[written].append(_capture(host, sandbox))
            host.clear()
            host.wait_for_collection()
            host.run("sync")
        flushes.append(_write_and_flush(host, mib)[1])
    (freeze_idle, reply_idle), (freeze, reply) = (map(median, zip(*captures[n], strict=True)) for n in (0, mib))
    return [
        Row(f"freeze added by {mib} MiB unflushed, against flushing it", freeze - freeze_idle, median(flushes), 0.1),
        Row(f"freeze with {mib} MiB unflushed, against none", freeze, freeze_idle),
        Row(f"reply with {mib} MiB unflushed, against none", reply, reply_idle),
    ]


def long_history(host):
    count, repeats = (40, 5) if host.emulated_twice else (300, 20)
    with host.create() as sandbox:
        keeper, names = Keeper.start(host, sandbox), []
        for _ in range(count):
            keeper.grow(1024, 1024, sync=True)
            names.append(sandbox.create_snapshot().snapshot_id)
    host.wait_for_collection()

    restores = {names[0]: [], names[-1]: []}
    for _ in range(repeats):
        for name, times in restores.items():
            elapsed, child = timed(lambda name=name: host.create(name))
            times.append(elapsed)
            child.kill()
    after_one, after_all = restores.values()
    return [
        Row(f"restore after {count} captures, against one", median(after_all), median(after_one), 1.5),
        Row("the first of those restores, with a cold memory image", after_all[0], after_one[0]),
    ]


def measure(host):
    return dirty_memory(host) + unflushed_writes(host) + long_history(host)
