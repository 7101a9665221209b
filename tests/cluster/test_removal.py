"""`agentenv nodes rm`, with lazy layers in a real store."""

import json

import pytest

from tests.cluster.clients import create_on, kept_on, pause_and_store, resume_on, verify
from tests.hosts.cluster import LOST_AFTER_S, powered_off, statuses

pytestmark = pytest.mark.full


def test_a_removed_nodes_snapshots_outlive_its_pins_and_it_can_come_back(cluster, nodes):
    a, b, c = nodes
    sandbox, keeper = kept_on(a)
    (unstored,) = sandbox.fork(timeout=3600)
    a.agentenv("snapshot", "create", "--name", "mark", "--stored-within", "100", sandbox.sandbox_id)
    pause_and_store(a, sandbox)
    assert "is a member" in b.refusal("nodes", "rm", a.id)
    assert a.id in b.agentenv("nodes")
    unstored.pause()
    with powered_off(a):
        b.wait(lambda: a.id not in statuses(b), 4 * LOST_AFTER_S)
        assert json.loads(b.agentenv("nodes", "rm", "--json", a.id))["freedPins"] > 0
        assert c.agentenv("nodes", "rm", a.id).strip() == "0 sandboxes moved, 0 ended, 0 pins freed"
        assert not [key for key in cluster.s3.keys() if f"/{a.id}-" in key]  # noqa: SIM118
        assert c.ending(unstored)["reason"] == "node_lost"
        b.agentenv("gc", "--all")
        verify(keeper, c, create_on(c, "mark").sandbox_id)

    cluster.wait_until_whole()
    assert "had been removed" in a.whole_log()
    resume_on(a, sandbox).raise_for_status()
    verify(keeper, b)
