"""Every test here uses three real agents, and fails if it leaves a VM, or an object that no node needs."""

import re
from pathlib import Path

import pytest

from tests.hosts.cluster import open_cluster


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.vm)
            item.add_marker(pytest.mark.portable)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := (item.funcargs or {}).get("cluster")):
        report.sections.append(("the nodes' logs", cluster.log()))
    return report


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("cluster"), full=request.config.getoption("full")) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def nodes(cluster):
    yield cluster.nodes
    cluster.wait_until_whole()
    for node in cluster.nodes:
        node.clear()
    cluster.expect_vms(0, 0, 0)

    def strays():
        """What may stay is each node's own base, guest and their memory, which it has no reason to send again."""
        query = "SELECT key FROM known_layers WHERE key GLOB 'layers/*' AND NOT remote"
        own = [(key, node.id) for node in cluster.nodes for (key,) in node.sql(query)]
        found = {re.sub(r"-[a-z0-9]{20}$", "", key) for key in cluster.s3.keys()}  # noqa: SIM118
        return found ^ {name for key, node_id in own for name in (key, f"pins/{key}/{node_id}")}

    try:
        cluster.nodes[0].wait(lambda: not strays(), 30)
    except AssertionError:
        raise AssertionError(f"stray in the store, or missing from it: {strays()}") from None


@pytest.fixture
def count(request):
    """Picks a count: `count(quick, full)`."""
    return lambda quick, full: full if request.config.getoption("full") else quick
