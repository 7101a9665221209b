"""A resume, beside a bare restore of the same snapshot. Each round has a new one, which no VM has mapped before."""

from statistics import median

from benchmarks.bare import bare_vmm, settle
from benchmarks.rows import Row, timed


def measure(host):
    ours, bare = [], []
    with bare_vmm(host) as vmm, host.create() as sandbox:
        vmm.order("restore", 1)
        for _ in range(7 if host.emulated_twice else 50):
            sandbox.commands.run("true")
            sandbox.pause()
            vmm.load(sandbox)
            bare.append(vmm.order("restore", 1)["ms"])
            settle(host)
            ours.append(timed(lambda: sandbox.connect(timeout=3600))[0])
    return [Row("resume", median(ours), median(bare), 1.25)]
