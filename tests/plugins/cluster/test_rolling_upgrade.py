"""Agents of the first release are upgraded one by one, and their cluster works at every step. The VMM is a stand-in."""

import itertools

import pytest

from benchmarks.stand_in.cluster import stand_in_cluster
from tests.cluster.clients import HERE
from tests.hosts.host import API_KEY

pytestmark = [pytest.mark.slow, pytest.mark.full]

ON_IT = {"headers": {"X-API-Key": API_KEY, **HERE}}


def create_on(node):
    body = {"templateID": "base", "timeout": 3600}
    return node.api("POST", "/sandboxes", body, **ON_IT).raise_for_status().json()["sandboxID"]


def store(node, sandbox_id):
    node.api("POST", f"/sandboxes/{sandbox_id}/pause", {}).raise_for_status()
    assert node.api("GET", f"/sandboxes/{sandbox_id}?waitForStored=100").json()["stored"]


def holders(nodes, sandbox_id):
    return [node for node in nodes if node.sql("SELECT 1 FROM sandboxes WHERE id = ?", sandbox_id)]


def test_sandboxes_are_found_listed_moved_and_failed_over_in_a_mixed_cluster(tmp_path):
    with stand_in_cluster(tmp_path / "cluster", lost_after_s=15) as cluster:
        cluster.grow(3, released=True)
        a, b, c = nodes = cluster.nodes
        moving, owners = create_on(a), {create_on(node): node for node in nodes}
        for upgraded in (a, b):
            upgraded.upgrade()
            cluster.wait_until_whole()
            owners[create_on(upgraded)] = upgraded
            for node, (sandbox_id, owner) in itertools.product(nodes, owners.items()):
                assert node.api("GET", f"/sandboxes/{sandbox_id}").json()["clientID"] == owner.id
            for node in (c, b, a):
                assert node.states().keys() == {moving, *owners}
                store(a, moving)
                node.api("POST", f"/sandboxes/{moving}/resume", {"timeout": 3600}, **ON_IT).raise_for_status()
                node.wait(lambda: holders(nodes, moving) == [node])  # noqa: B023

        store(b, stored := create_on(c))
        (running,) = (sandbox_id for sandbox_id, owner in owners.items() if owner is c)
        c.stop_agent(crash=True)
        a.wait(lambda: holders([a, b], stored), 60, "the failover that no request asks for")
        assert a.api("GET", f"/sandboxes/{running}/ending").json()["reason"] == "node_lost"
        c.upgrade()
        cluster.wait_until_whole()
        c.wait(lambda: not c.sql("SELECT id FROM sandboxes"))
        assert c.states().keys() == {moving, stored, *owners} - {running}

        before = cluster.etcd_metric("etcd_debugging_mvcc_events_total")
        create_on(c)
        c.wait(lambda: cluster.etcd_metric("etcd_debugging_mvcc_events_total") > before)
        assert cluster.etcd_metric("etcd_debugging_mvcc_events_total") == before + 1
