"""The host memory of sandboxes that were paused and resumed, over that of as many that never paused."""

from statistics import median

from benchmarks.rows import Row, timed
from tests.hosts.memory import MIB, Memory
from tests.scenarios.shell import run

COUNT, PAUSES, TARGET = 8, 5, 1.3


def _drop_images(host):
    """The block server does so 30 s after an image's last VM. Pages that a VM maps stay."""
    host.sh(
        'for file in "$1"/blockd/fuse/*; do dd if="$file" iflag=nocache count=0 2>/dev/null || :; done', host.runtime
    )


def _held_mib(host):
    """Their private pages and page tables, and the page cache of memory images."""
    memory = Memory.of(host)
    assert len(memory.vmms) == COUNT
    return (memory.in_vmms("guest") + memory.in_vmms("tables") + memory.cache["memory images"]) / MIB


def _work(host, sandboxes):
    """Python takes a guest in the lab several seconds."""
    for sandbox in sandboxes:
        run(sandbox, "ls /" if host.emulated_twice else "python3 -c 'import json'")


def _pause_and_resume(host, sandboxes):
    """Returns each resume's milliseconds."""
    for sandbox in sandboxes:
        sandbox.pause()
    _drop_images(host)
    return [timed(lambda each=each: each.connect(timeout=3600))[0] for each in sandboxes]


def _started(host):
    host.clear()
    _drop_images(host)
    _work(host, sandboxes := [host.create() for _ in range(COUNT)])
    return sandboxes


def measure(host):
    with host.pool_of(slots=2):  # no spare VMM, which would count as a sandbox's
        sandboxes = _started(host)
        for _ in range(PAUSES):
            _work(host, sandboxes)
        never_paused = _held_mib(host)

        sandboxes = _started(host)
        for _ in range(PAUSES):
            patched_ms = _pause_and_resume(host, sandboxes)
            _work(host, sandboxes)
        resumed = _held_mib(host)

        host.reload(sandboxes={"max_memory_patch_mib": 0})
        try:
            whole_ms = _pause_and_resume(host, sandboxes)
            _work(host, sandboxes)
            unshared = _held_mib(host)
        finally:
            host.reload()
    return [
        Row(
            f"{COUNT} sandboxes resumed {PAUSES} times, over {COUNT} never paused", resumed, never_paused, TARGET, "MiB"
        ),
        Row("the same after one more resume, without a patch", unshared, never_paused, unit="MiB"),
        Row("a resume with a patch, over one without", median(patched_ms), median(whole_ms)),
    ]
