"""The density workload on different images with a common base, beside the same on clones of one of them."""

from benchmarks.density import COUNT, SIZE_MIB, WORK, create, work_and_wait
from benchmarks.images import pull_variants
from benchmarks.rows import Row
from tests.hosts.memory import MIB

LAB_COUNT = 6
LAB_WORK = """
    set -e
    cat /bin/busybox >/dev/null
    head -c 4194304 /dev/urandom >data
    dd if=/dev/zero of=/dev/null bs=24M count=1 2>/dev/null
"""
"""The lab's images are busybox, and its guests take half a minute to touch 100 MiB."""


def _ratios(host, templates, size_mib, work):
    """Promised RAM over host memory, over that less the page cache, and over the guests' own pages."""
    sandboxes = [create(host, template, size_mib) for template in templates]
    readings = work_and_wait(host, sandboxes, work)
    for sandbox in sandboxes:
        sandbox.kill()
    last, promised = readings[max(readings)], len(templates) * size_mib * MIB
    return [promised / held for held in (last.total, last.total - sum(last.cache.values()), last.in_vmms("guest"))]


def measure(host):
    count, size_mib, work = (LAB_COUNT, host.memory_mib, LAB_WORK) if host.emulated_twice else (COUNT, SIZE_MIB, WORK)
    one, *different = pull_variants(host, 1 + count)
    host.agentenv("template", "prepare", one, "--own-capture", "--memory-mib", str(size_mib))
    ours, clones = (_ratios(host, templates, size_mib, work) for templates in (different, [one] * count))
    note = ", cut down for the lab" if host.emulated_twice else ""
    name = f"density of {count} images of {size_mib} MiB{note}, against {count} clones"
    yield Row(name, ours[0], clones[0], 0.85, "times", True)
    yield Row("the same, without the page cache, which some machines drop", ours[1], clones[1], unit="times")
    yield Row("the same, of the guests' private pages alone", ours[2], clones[2], unit="times")
