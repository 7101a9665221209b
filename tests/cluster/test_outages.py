"""Whatever fails, nothing that was reported as stored is lost, and no sandbox is served from two places."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from e2b import SandboxException

from tests.cluster.clients import create_on, described, kept_on, pause_and_store, resume_on, through, verify
from tests.hosts.cluster import LOST_AFTER_S, firewalled, powered_off, statuses
from tests.scenarios.shell import run

pytestmark = pytest.mark.full


@contextmanager
def stopped(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


def running_and_stored(node):
    """Two sandboxes with the same content."""
    running, keeper = kept_on(node)
    (stored,) = running.fork(timeout=3600)
    pause_and_store(node, stored)
    return running, stored, keeper


def wait_for_loss(node, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}/ending"
    node.wait(lambda: node.api("GET", path).is_success, 4 * LOST_AFTER_S, "its loss")
    ending = node.ending(sandbox)
    assert (ending["reason"], ending["hostFault"]) == ("node_lost", True)


def test_a_dead_nodes_running_sandboxes_are_lost_and_its_stored_ones_resume(cluster, nodes):
    a, b, c = nodes
    running, stored, keeper = running_and_stored(a)
    a.agentenv("snapshot", "create", "--name", "mark", "--stored-within", "100", running.sandbox_id)
    by_b = through(b, running)
    unstored, abandoned = running.fork(count=2, timeout=3600)
    with firewalled(a, "tcp dport 8333 reject with tcp reset"):
        for each in (unstored, abandoned):
            each.pause()
            assert not described(b, each, 1)["stored"]
        with powered_off(a):
            assert f"Warning: node {a.id} is not answering" in b.agentenv("ls")
            assert f"node {a.id} is not answering" in b.refusal("inspect", running.sandbox_id[:6])
            wait_for_loss(b, running)
            wait_for_loss(c, running)
            with pytest.raises(SandboxException, match="reason=node_lost host_fault=true"):
                run(by_b, "true")
            b.wait(lambda: b.states() == {stored.sandbox_id: "paused"})
            verify(keeper, c, through(b, stored).sandbox_id)
            verify(keeper, b, c.create("mark").sandbox_id)
            assert f"is only on node {a.id}, which is down" in b.refusal("resume", unstored.sandbox_id)
            c.agentenv("kill", abandoned.sandbox_id)

    cluster.wait_until_whole()
    a.wait(lambda: a.sql("SELECT id FROM sandboxes") == [[unstored.sandbox_id]])
    assert described(a, stored)["clientID"] != a.id
    verify(keeper, a, through(b, unstored).sandbox_id)


def test_a_node_that_is_cut_off_gives_up_what_it_no_longer_owns(cluster, nodes):
    a, b, c = nodes
    running, stored, keeper = running_and_stored(a)
    under_way = through(b, running).commands.run("sleep infinity", background=True, timeout=0)
    with firewalled(a, "drop"):
        with pytest.raises(SandboxException, match="reason=node_lost"):
            under_way.wait()
        wait_for_loss(b, running)
        assert resume_on(c, stored).json()["clientID"] == c.id
        verify(keeper, b, stored.sandbox_id)

        # It cannot know, so it goes on with what runs there alone, and starts nothing.
        keeper.verify()
        assert resume_on(a, stored).status_code == 503
        assert "etcd" in a.refusal("create")
        assert cluster.vms() == [1, 0, 1]

    cluster.expect_vms(0, 0, 1)
    assert a.ending(running)["reason"] == "node_lost"
    a.wait(lambda: not a.sql("SELECT id FROM sandboxes"))
    verify(keeper, a, stored.sandbox_id)


def test_while_etcd_is_down_what_runs_is_served_and_afterwards_nothing_is_lost(cluster, nodes):
    a, b, c = nodes
    running, stored, keeper = running_and_stored(a)
    by_b, doomed = through(b, running), create_on(c)
    with stopped(cluster.etcd):
        time.sleep(LOST_AFTER_S + 2)
        assert run(by_b, "echo served") == "served\n"
        assert len(c.states()) == 3
        for command in (["create"], ["resume", stored.sandbox_id], ["snapshot", "create", running.sandbox_id]):
            assert "etcd at https://" in b.refusal(*command)
        by_b.pause()
        by_b.connect()
        b.agentenv("kill", doomed.sandbox_id)
        a.restart_agent(crash=True)
        keeper.verify()

    cluster.wait_until_whole()
    verify(keeper, b)
    resume_on(c, stored).raise_for_status()
    verify(keeper, a, stored.sandbox_id)
    assert a.ending(doomed)["reason"] == "killed"
    assert cluster.vms() == [1, 0, 1]


def test_after_an_outage_that_all_nodes_shared_none_takes_the_others_for_dead(cluster, nodes):
    a, b, c = nodes
    sandbox = through(a, create_on(c))
    relayed = sandbox.commands.run("read -r line; echo $line", background=True, stdin=True, timeout=0)
    away = "tcp dport 2379 reject with tcp reset"
    with firewalled(c, away):
        with firewalled(a, away), firewalled(b, away):
            time.sleep(LOST_AFTER_S + 2)
        a.wait(lambda: statuses(a).keys() == {a.id, b.id})
        assert a.api("GET", f"/sandboxes/{sandbox.sandbox_id}").status_code == 503
    cluster.wait_until_whole()
    relayed.send_stdin("kept\n")
    assert relayed.wait().stdout == "kept\n"


def test_an_etcd_that_is_restored_from_a_backup_is_not_believed(cluster, nodes):
    a, b, _ = nodes
    data, backup = cluster.etcd.folder / "default.etcd", cluster.etcd.folder / "backup"
    with stopped(cluster.etcd):
        shutil.copytree(data, backup)
    cluster.wait_until_whole()
    running, stored, keeper = running_and_stored(a)
    running.create_snapshot("mark")
    time.sleep(LOST_AFTER_S / 2)  # for the revision to reach the disk
    with stopped(cluster.etcd):
        shutil.rmtree(data)
        backup.rename(data)
    a.restart_agent()
    for node in (a, b):
        node.wait(lambda: "etcd has gone back" in node.refusal("create"))  # noqa: B023

    cluster.etcd.wipe()
    cluster.etcd.start()
    cluster.wait_until_whole()
    for sandbox in (running, stored.connect(), create_on(a, "mark")):
        verify(keeper, a, sandbox.sandbox_id)


@pytest.mark.parametrize("under_their_watches", [False, True])
def test_nodes_that_find_etcd_empty_fill_it_again(cluster, nodes, under_their_watches):
    a, b, c = nodes
    running, stored, keeper = running_and_stored(a)
    running.create_snapshot("mark")
    joins = a.whole_log().count("is a member")
    if under_their_watches:
        cluster.etcd.delete_our_keys()
    else:
        cluster.etcd.wipe()
        cluster.etcd.start()
    a.wait(lambda: a.whole_log().count("is a member") > joins)
    cluster.wait_until_whole()
    b.wait(lambda: b.api("GET", f"/sandboxes/{stored.sandbox_id}").json().get("stored"))
    resume_on(c, stored).raise_for_status()
    for sandbox in (running, stored, create_on(b, "mark")):
        verify(keeper, b, sandbox.sandbox_id)
    assert [item["snapshotID"] for item in c.api("GET", "/snapshots").json()] == ["mark:default"]


def test_when_s3_stops_in_the_middle_of_an_upload_nothing_is_half_stored(cluster, nodes):
    a, b, c = nodes
    running, stored, keeper = running_and_stored(a)
    at_first = keeper.copy()
    keeper.grow(40 << 10)
    manifests = {key for key in cluster.s3.keys() if key.startswith("manifests/")}  # noqa: SIM118
    with firewalled(a, "tcp dport 8333 quota over 20 mbytes counter drop"):
        running.pause()
        a.wait(lambda: "counter packets 0" not in a.run("nft", "list chain inet trouble output"), 60)
        cluster.s3.kill()
    with stopped(cluster.s3):
        assert not described(b, running, 1)["stored"]
        refusal = resume_on(b, stored)
        assert (refusal.status_code, "the snapshot store" in refusal.text) == (503, True)
        verify(keeper, c, running.connect().sandbox_id)
    assert {key for key in cluster.s3.keys() if key.startswith("manifests/")} == manifests  # noqa: SIM118

    pause_and_store(a, running)
    for node, sandbox, expected in ((b, running, keeper), (c, stored, at_first)):
        assert resume_on(node, sandbox).json()["clientID"] == node.id
        verify(expected, node, sandbox.sandbox_id)


def test_a_guest_that_needs_what_only_s3_has_sits_out_an_outage(cluster, nodes):
    a, b, _ = nodes
    sandbox, keeper = kept_on(a, memory_kib=8 << 10)
    pause_and_store(a, sandbox)
    resume_on(b, sandbox).raise_for_status()
    assert run(sandbox, "echo fetched") == "fetched\n"
    with ThreadPoolExecutor(1) as thread, stopped(cluster.s3):  # even envd's reply may need a page from there
        waiting = thread.submit(sandbox.commands.run, "git --version", timeout=0)
        time.sleep(3)
        assert (described(a, sandbox)["state"], waiting.done()) == ("running", False)
    assert "git version" in waiting.result().stdout
    keeper.verify()
    assert described(a, sandbox)["ioError"] is None
