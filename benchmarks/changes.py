"""The list of ten changed files, in an image of 60,000 files and in one of 600."""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.bare import settle
from benchmarks.rows import Row, timed
from tests.images import stock
from tests.images.oci import layer
from tests.images.registry import running_registry
from tests.images.tars import member
from tests.scenarios.shell import run

MANY, FEW, CHANGED, PER_FOLDER, ROUNDS = 60_000, 600, 10, 100, 5


def _paths(count):
    return [f"/src/{number // PER_FOLDER}/{number}.py" for number in range(count)]


def _pull(host, registry, count):
    files = layer(*(member(path[1:], path.encode()) for path in _paths(count)))
    host.agentenv(
        "template", "pull", registry.publish(f"files:{count}", stock.busybox().plus(files)), "--name", f"f{count}"
    )


def _round(host, count):
    """Milliseconds for a running sandbox, for it paused, and for a grader with those files."""

    def list_changes():
        settle(host)
        elapsed, reply = timed(lambda: host.api("GET", f"/sandboxes/{sandbox.sandbox_id}/changes"))
        assert reply.json() == [{"path": path, "kind": "modified"} for path in sorted(changed)], reply.text
        return elapsed

    changed = _paths(count)[:: count // CHANGED]
    with host.create(f"f{count}") as sandbox:
        run(sandbox, "; ".join(f"echo >>{path}" for path in changed))
        running = list_changes()
        sandbox.pause()
        paused = list_changes()
        grading, reply = timed(lambda: host.api("POST", f"/sandboxes/{sandbox.sandbox_id}/grade", {"paths": ["/src"]}))
        host.api("DELETE", f"/sandboxes/{reply.raise_for_status().json()['sandboxID']}")
    return running, paused, grading


def measure(host):
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        running_registry(Path(folder)) as bare_registry,
        bare_registry.serving(host) as registry,
    ):
        for count in (MANY, FEW):
            _pull(host, registry, count)
    first, *rounds = [(*_round(host, MANY), *_round(host, FEW)) for _ in range(1 + ROUNDS)]
    running, paused, grading, few_running, few_paused, few_grading = map(median, zip(*rounds, strict=True))
    among = f"{CHANGED} changes among {MANY:,} files, against {FEW}"
    return [
        Row(f"{among}: running", running, few_running, 2),
        Row(f"{among}: paused", paused, few_paused, 2),
        Row(f"{among}: the image's first call, which makes its index", first[0], first[3]),
        Row(f"{among}: starting a grader", grading, few_grading),
    ]
