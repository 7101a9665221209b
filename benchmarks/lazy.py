"""The registry requests of a create and a pytest run on a lazy image, beside those of the released agent.

Every request counts, also those made in the background, for which nobody may have waited.
"""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from agentenv_plugins.ublk_overlaybd.trace_writer import ROUND_S
from benchmarks.rows import Row
from tests.hosts.local import local_host
from tests.hosts.release import released_host
from tests.images import pytest_image
from tests.images.redirects import Redirects
from tests.images.registry import running_registry


class _Traffic(NamedTuple):
    requests: int
    redirects: int
    mib: float


def _run_suite(host, proxy):
    proxy.interfere = Redirects(proxy.registry, host.registry)
    proxy.passed.clear()
    with host.create(f"{host.registry}/suite:lazy") as sandbox:
        pytest_image.run_suite(sandbox)
        statuses = [status for _, _, status, _ in proxy.passed]
        return _Traffic(len(statuses), statuses.count(307), proxy.sent_bytes / 2**20)


def _on_the_first_node(registry, folder):
    """It pushes the image, and then runs it lazily and writes its traces."""
    with local_host(folder, small_disk=False) as host, registry.serving(host) as proxy:
        registry.publish("suite:tars", pytest_image.build(0)[0])
        pytest_image.push_as_lazy(host, "suite:tars", "suite:lazy")
        host.reconfigure(overlaybd={"write_traces": True})
        traffic = _run_suite(host, proxy)
        time.sleep(3 * ROUND_S * host.scale)  # a round to see the last reads, one to see no more, and one to write
        return traffic


def measure(host):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folders = {name: Path(scratch, name) for name in ("registry", "first", "release")}
        for folder in folders.values():
            folder.mkdir()
        with running_registry(folders["registry"]) as registry:
            first = _on_the_first_node(registry, folders["first"])
            with registry.serving(host) as proxy:
                second = _run_suite(host, proxy)
            host.clear()
            with released_host(host, folders["release"]) as release, registry.serving(release.host) as proxy:
                released = _run_suite(release.host, proxy)
    return [
        Row("lazy pytest run on a second node, requests", second.requests, released.requests, 0.25, "count"),
        Row(
            "lazy pytest run on a second node, requests less redirects",
            second.requests - second.redirects,
            released.requests - released.redirects,
            unit="count",
        ),
        Row("lazy pytest run on a second node, fetched", second.mib, released.mib, unit="MiB"),
        Row("lazy pytest run on the first node, requests", first.requests, released.requests, unit="count"),
        Row("lazy pytest run on the first node, fetched", first.mib, released.mib, unit="MiB"),
    ]
