"""A paused sandbox resumes on any node, and on one only."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.clients import HERE, described, kept_on, pause_and_store, resume_on, through, verify
from tests.hosts.cluster import received_bytes
from tests.scenarios.shell import at_once, run


def test_a_sandbox_is_made_on_one_node_used_through_a_second_and_resumed_on_a_third(cluster, nodes, record_property):
    a, b, c = nodes
    sandbox, keeper = kept_on(a, memory_kib=32 << 10)
    by_b = through(b, sandbox)
    assert run(by_b, "echo $E2B_SANDBOX_ID | tee file") == f"{sandbox.sandbox_id}\n"
    by_b.pause()

    before = received_bytes(c)
    on_c = through(c, sandbox, api_headers=HERE)
    assert run(on_c, "cat file") == f"{sandbox.sandbox_id}\n"
    fetched = received_bytes(c) - before
    stored = sum(
        int(key.split("-")[-1]) for (key,) in c.sql("SELECT key FROM stored_objects WHERE key GLOB 'layers/*'")
    )
    record_property("received by the third node", f"{fetched >> 20} of {stored >> 20} MiB, {fetched / stored:.0%}")
    assert fetched < stored / 2
    cluster.expect_vms(0, 0, 1)
    assert described(a, sandbox)["clientID"] == c.id
    verify(keeper, a)

    # Its old node has let go, and its next capture builds on layers that it has not fetched.
    a.wait(lambda: not a.sql("SELECT 1 FROM pins WHERE key GLOB 'manifests/*'"))
    keeper.grow(256, 256)
    pause_and_store(a, sandbox)
    assert resume_on(b, sandbox).json()["clientID"] == b.id
    verify(keeper, c)


def test_of_two_nodes_that_race_to_resume_a_sandbox_one_wins(cluster, nodes, count, record_property):
    sandbox, keeper = kept_on(nodes[0])
    owner, winners = nodes[0], []
    for number in range(count(3, 50)):
        keeper.grow(16)
        pause_and_store(owner, sandbox)
        others = [node for node in nodes if node is not owner]
        racers = [others, [owner, others[0]]][number % 3 == 2]
        seen = [len(node.whole_log()) for node in nodes]
        replies = at_once(lambda node: resume_on(node, sandbox, "connect"), racers)
        assert sorted(reply.status_code for reply in replies) == [200, 201], [reply.text for reply in replies]
        (owner,) = {node for node in nodes for reply in replies if reply.json()["clientID"] == node.id}
        assert cluster.vms() == [node is owner for node in nodes]
        assert sum(node.whole_log()[at:].count("is resumed") for node, at in zip(nodes, seen, strict=True)) == 1
        assert keeper.ask("memory") == keeper.memory
        winners.append(nodes.index(owner))
    keeper.verify()
    record_property("wins of each node", [winners.count(number) for number in range(3)])


@pytest.mark.full
def test_a_drain_moves_what_runs_and_what_is_paused(cluster, nodes):
    a, b, _ = nodes
    sandbox, keeper = kept_on(a)
    (paused,) = sandbox.fork(timeout=3600)
    paused.pause()
    sandbox.set_timeout(1000)
    before = sandbox.get_info().end_at
    try:
        a.agentenv("drain")
        moved = [described(a, each) for each in (sandbox, paused)]
        assert [(each["state"], each["clientID"] != a.id) for each in moved] == [("running", True), ("paused", True)]
        assert 0 <= (sandbox.get_info().end_at - before).total_seconds() < 1000
        verify(keeper, a)
        verify(keeper, b, paused.connect().sandbox_id)
        assert described(a, a.create())["clientID"] != a.id
        assert cluster.vms()[0] == 0
    finally:
        a.agentenv("drain", "--undo")


@pytest.mark.full
def test_the_clients_of_a_drained_node_go_on_without_an_error(cluster, nodes):
    def work(node):
        handle, done = handles[node.id], 0
        while not draining.done():
            run(handle, f"echo >>/dev/shm/{node.id}")
            assert handle.get_info().state == "running"
            done += 1
        assert len(run(handle, f"cat /dev/shm/{node.id}")) == done > 0

    a = nodes[0]
    sandbox, keeper = kept_on(a)
    handles = {node.id: through(node, sandbox) for node in nodes}
    background = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    try:
        with ThreadPoolExecutor() as pool:
            draining = pool.submit(a.agentenv, "drain")
            at_once(work, nodes)
        draining.result()
        assert (cluster.vms()[0], sum(cluster.vms())) == (0, 1)
        with pytest.raises(Exception, match="it is moving to another node"):
            background.wait()
        assert background.pid in [each.pid for each in sandbox.commands.list()]
        verify(keeper, a)
    finally:
        a.agentenv("drain", "--undo")


@pytest.mark.full
def test_a_change_to_a_stored_sandbox_goes_with_it(nodes):
    a, b, c = nodes
    sandbox, keeper = kept_on(a)
    snapshot_id, at_snapshot = sandbox.create_snapshot().snapshot_id, keeper.copy()
    keeper.grow(256, 256)
    pause_and_store(b, sandbox)
    path = f"/sandboxes/{sandbox.sandbox_id}"
    c.api("POST", f"{path}/rollback", {"snapshotID": snapshot_id}).raise_for_status()
    assert described(b, sandbox, 60)["stored"]
    b.api("PUT", f"{path}/network", {"denyOut": ["0.0.0.0/0"]}).raise_for_status()
    resume_on(c, sandbox).raise_for_status()
    assert described(a, sandbox)["network"]["denyOut"] == ["0.0.0.0/0"]
    verify(at_snapshot, b)

    pause_and_store(a, sandbox)
    assert through(a, sandbox).kill()
    assert [node.ending(sandbox)["reason"] for node in nodes] == ["killed"] * 3
