"""What five nodes that start one lazy image at once take from its registry, beside one node alone."""

from benchmarks.rows import Row
from tests.cluster.clients import create_on
from tests.hosts.cluster import open_cluster
from tests.hosts.mirror import serving_all, wait_for_mirrors
from tests.images import pytest_image
from tests.images.registry import running_registry
from tests.scenarios.shell import at_once

NODES = 5


def _with_default_mirror(cluster, node):
    return {"s3": cluster.s3.settings, "mirror": {}}


def _traffic(cluster, proxy, readers):
    """The registry's MiB and requests, from the creates to the end of pytest."""
    assert not [path for node in cluster.nodes for path in node.home.glob("chunks/*/*")]
    cluster.wait_until_whole()
    wait_for_mirrors(cluster.nodes)
    proxy.passed.clear()
    at_once(lambda node: pytest_image.run_suite(create_on(node, f"{proxy.address}/suite:lazy")), readers)
    return proxy.sent_bytes / 2**20, len(proxy.passed)


def _forget(node):
    """Its block server goes with its agent, and with that the indexes that it keeps for other nodes."""
    node.clear()
    node.wait(lambda: not any(node.home.glob("chunks/*/*")), 60)
    node.restart_machine()


def measure(folder):
    for name in ("registry", "mirror"):
        (folder / name).mkdir()
    with (
        running_registry(folder / "registry") as registry,
        open_cluster(folder / "mirror", full=False, variant=_with_default_mirror, size=NODES) as cluster,
        serving_all(registry, cluster.nodes) as proxy,
    ):
        first = cluster.nodes[0]
        registry.publish("suite:tars", pytest_image.build(0)[0])
        first.agentenv("template", "pull", f"{proxy.address}/suite:tars")
        pytest_image.push_as_lazy(first, "suite:tars", "suite:lazy")
        first.clear()
        alone = _traffic(cluster, proxy, [first])
        _forget(first)
        together = _traffic(cluster, proxy, cluster.nodes)
        first.clear()
    return [
        Row(f"{NODES} nodes start a lazy image, from the registry", together[0], alone[0], 1.3, "MiB"),
        Row(f"{NODES} nodes start a lazy image, requests", together[1], alone[1], unit="count"),
    ]
