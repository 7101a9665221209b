"""Starts of images that have never run, each timed to the end of its first command."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from e2b import Sandbox

from benchmarks.bare import settle
from benchmarks.rows import Row, timed
from tests.images import stock
from tests.images.oci import layer
from tests.images.registry import running_registry
from tests.images.tars import member

ROUNDS = 3
MIB = 1 << 20


def pull_variants(host, count):
    """Templates that differ in one small layer over a common base. The lab is too slow to convert Debian."""
    base = stock.busybox() if host.emulated_twice else stock.debian()
    names = [f"image{number}" for number in range(count)]
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        running_registry(Path(folder)) as bare_registry,
        bare_registry.serving(host) as registry,
    ):
        for name in names:
            image = registry.publish(f"variant:{name}", base.plus(layer(member("name", name.encode()))))
            host.agentenv("template", "pull", image, "--name", name)
    return names


def _first_command(host, template, **body):
    reply = host.api("POST", "/sandboxes", {"templateID": template, "timeout": 3600, **body}).raise_for_status()
    sandbox = Sandbox.connect(reply.json()["sandboxID"], timeout=3600, **host.sdk_options())
    assert sandbox.commands.run("cat /name", timeout=0).stdout == template
    return sandbox


def _one(host, template, **body):
    settle(host)
    elapsed, sandbox = timed(lambda: _first_command(host, template, **body))
    sandbox.kill()
    return elapsed


def _at_once(host, templates):
    settle(host)
    with ThreadPoolExecutor(len(templates)) as threads:
        elapsed, sandboxes = timed(lambda: list(threads.map(lambda each: _first_command(host, each), templates)))
    for sandbox in sandboxes:
        sandbox.kill()
    return elapsed


def _stored_bytes(host):
    host.empty_pool()
    return host.stored_bytes()


def _never_run(host, warm, others):
    """The baseline has a capture of its own, as a template that is started again and again soon has."""
    before = _stored_bytes(host)
    _one(host, warm)
    rounds = [(_one(host, other), _one(host, warm), _one(host, others[0])) for other in others[1:]]
    fresh, own, repeated = map(median, zip(*rounds, strict=True))
    name = f"{len(rounds)} images that have never run"
    yield Row(f"{name}, against one with its own capture", fresh, own, 1.3)
    yield Row(f"{name}, against repeated starts on the shared guest", fresh, repeated)
    yield Row(
        "stored for each by starting it, over 1 MiB", (_stored_bytes(host) - before) / len(rounds) / MIB, 1, 1, "MiB"
    )


def _with_drives(host, template, source, count):
    drives = [{"driveID": "data", "source": {"image": source}}, {"driveID": "scratch", "readOnly": False}]
    rounds = [
        (_one(host, template, attachedDrives=drives, diskSizeMB=32 << 10), _one(host, template))
        for _ in range(1 + count)
    ]
    yield Row("two drives and a larger disk, against none", *map(median, zip(*rounds[1:], strict=True)), 1.2)


def measure(host):
    """Only six sandboxes at once fit in the lab."""
    fresh_count, burst_count, drive_rounds = (20, 6, 5) if host.emulated_twice else (20, 32, 10)
    warm, *others = pull_variants(host, 2 + max(fresh_count, burst_count))
    host.agentenv("template", "prepare", warm, "--own-capture")
    yield from _never_run(host, warm, others[: 1 + fresh_count])
    yield from _with_drives(host, others[0], others[1], drive_rounds)
    rounds = [(_at_once(host, others[:burst_count]), _at_once(host, [warm] * burst_count)) for _ in range(ROUNDS)]
    name = f"{burst_count} different images at once, against one with its own capture"
    yield Row(name, *map(median, zip(*rounds, strict=True)), 1.3)
