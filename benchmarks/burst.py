"""Many creates at once, until the last has run its first command, beside as many bare restores."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.bare import bare_vmm, settle
from benchmarks.rows import Row, timed

ROUNDS = 3
COMMAND = "true"


def _burst(host, count):
    def first_command(_):
        host.create().commands.run(COMMAND, timeout=0)

    settle(host)
    with ThreadPoolExecutor(count) as threads:
        elapsed, _ = timed(lambda: list(threads.map(first_command, range(count))))
    for sandbox_id in host.states():
        host.api("DELETE", f"/sandboxes/{sandbox_id}").raise_for_status()
    return elapsed


def measure(host):
    with bare_vmm(host) as vmm:
        settle(host)
        pool = host.node()["pool"]
        for count in (pool["vmms"] if host.emulated_twice else 32, 2 * pool["slots"]):
            vmm.order("restore", count)  # makes their roots
            rounds = [(_burst(host, count), vmm.order("restore", count, COMMAND)["ms"]) for _ in range(ROUNDS)]
            yield Row(f"burst of {count}, with a pool of {pool['slots']}", *map(median, zip(*rounds, strict=True)), 1.2)
