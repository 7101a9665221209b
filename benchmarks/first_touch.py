"""A guest's first touch of free memory: a private mapping of a FUSE file if it was restored, anonymous if booted."""

from statistics import median

from e2b import Sandbox

from benchmarks.rows import Row
from tests.scenarios.shell import run

ROUNDS = 3
TOUCH = """python3 -IS -c '
import mmap, time
started = time.perf_counter()
mmap.mmap(-1, {mib} << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
print((time.perf_counter() - started) * 1000)'"""


def _touch_ms(host, template, **body):
    reply = host.api("POST", "/sandboxes", {"templateID": template, "timeout": 3600, **body}).raise_for_status()
    with Sandbox.connect(reply.json()["sandboxID"], **host.sdk_options()) as sandbox:
        host.spares()
        return float(run(sandbox, TOUCH.format(mib=host.memory_mib // 4)))


def measure(host):
    rounds = []
    for _ in range(ROUNDS):
        with host.create() as parent:
            snapshot = parent.create_snapshot().snapshot_id  # whose memory image nobody has read yet
        rounds.append((_touch_ms(host, snapshot), _touch_ms(host, snapshot), _touch_ms(host, snapshot, memory=False)))
    first, later, booted = map(median, zip(*rounds, strict=True))
    name = f"first touch of {host.memory_mib // 4} MiB"
    return [Row(f"{name}, first clone against a boot", first, booted), Row(f"{name}, a later clone", later, booted)]
