"""A fork of a sandbox that has run a command, beside one bare capture and as many bare restores at once."""

from statistics import median

from benchmarks.bare import bare_vmm, settle
from benchmarks.rows import Row, timed

ROUNDS = 5


def _fork(host, parent, count):
    settle(host)
    elapsed, reply = timed(lambda: host.api("POST", f"/sandboxes/{parent.sandbox_id}/fork", {"count": count}))
    for child in reply.raise_for_status().json():
        host.api("DELETE", f"/sandboxes/{child['sandbox']['sandboxID']}").raise_for_status()
    return elapsed


def measure(host):
    count, ours, bare = 4 if host.emulated_twice else 16, [], []
    with bare_vmm(host) as vmm:
        vmm.order("restore", count + 1)  # makes their roots
        for _ in range(ROUNDS):
            with host.create() as parent:
                vmm.load(parent)
                parent.commands.run("true")
                ours.append(_fork(host, parent, count))
            bare.append(vmm.order("fork", count)["ms"])
    return [Row(f"fork of {count}", median(ours), median(bare), 1.25)]
