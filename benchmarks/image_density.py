"""The density workload on different images with a common base, beside the same on clones of one of them."""

from benchmarks.density import COUNT, SIZE_MIB, create, work_and_wait
from benchmarks.images import pull_variants
from benchmarks.rows import Row
from tests.hosts.memory import MIB


def _ratios(host, templates):
    """Promised RAM over host memory, and the same without the page cache, which some machines drop by themselves."""
    readings = work_and_wait(host, sandboxes := [create(host, template) for template in templates])
    for sandbox in sandboxes:
        sandbox.kill()
    last, promised = readings[max(readings)], COUNT * SIZE_MIB * MIB
    return promised / last.total, promised / (last.total - sum(last.cache.values()))


def measure(host):
    one, *different = pull_variants(host, 1 + COUNT)
    host.agentenv("template", "prepare", one, "--own-capture", "--memory-mib", str(SIZE_MIB))
    ours, clones = _ratios(host, different), _ratios(host, [one] * COUNT)
    yield Row(f"density of {COUNT} images, against {COUNT} clones", ours[0], clones[0], 0.85, "times", True)
    yield Row("the same, without the page cache", ours[1], clones[1], unit="times")
