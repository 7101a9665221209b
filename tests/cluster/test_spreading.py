"""A fork's children that do not fit on their parent's node start on the others."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.cluster.clients import described, kept_on, verify
from tests.scenarios.shell import at_once, run


@contextmanager
def admitting(nodes, *max_vms):
    with ExitStack() as undo:
        for node, most in zip(nodes, max_vms, strict=True):
            node.reload(capacity={"max_vms": most})
            undo.callback(node.reload)
        yield


def test_a_fork_of_more_children_than_one_node_admits_succeeds_and_each_has_the_memory(cluster, nodes, count):
    a, b, _ = nodes
    sandbox, keeper = kept_on(a, memory_kib=count(256, 8 << 10))
    most = count(2, 3)
    with admitting(nodes, most, most, most):
        children = sandbox.fork(count=count(3, 8), timeout=3600, request_timeout=300 * a.scale)
    assert not [child for child in children if isinstance(child, Exception)]
    assert (len(children) > most, max(cluster.vms()), sum(cluster.vms())) == (True, most, len(children) + 1)

    sandbox.kill()  # the children elsewhere go on reading its snapshot from the store
    at_once(lambda child: verify(keeper, b, child.sandbox_id), children)
    assert run(children[-1], "echo $E2B_SANDBOX_ID") == f"{children[-1].sandbox_id}\n"
    assert described(b, children[-1])["parentID"] == sandbox.sandbox_id


@pytest.mark.full
def test_the_children_elsewhere_are_undone_if_the_parents_agent_dies_in_the_fork(cluster, nodes):
    a, b, _ = nodes
    sandbox, keeper = kept_on(a)
    with admitting(nodes, 1, 1, 1), ThreadPoolExecutor() as pool:
        # The third child fits nowhere, and keeps the fork open while it waits for room.
        forking = pool.submit(a.api, "POST", f"/sandboxes/{sandbox.sandbox_id}/fork", {"count": 3, "timeout": 3600})
        a.wait(lambda: a.node()["sandboxWaitingCount"], 120, "the others have started their shares")
        assert cluster.vms() == [1, 1, 1]
        a.restart_agent(crash=True)
        with pytest.raises(httpx.TransportError):
            forking.result()
        cluster.expect_vms(1, 0, 0)
    cluster.wait_until_whole()
    assert [each["sandboxID"] for each in b.api("GET", "/v2/sandboxes").json()] == [sandbox.sandbox_id]
    verify(keeper, b)
