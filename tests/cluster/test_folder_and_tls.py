"""A second cluster, whose store is a folder and whose nodes call each other over mutual TLS."""

import pytest

from tests.cluster.clients import kept_on, pause_and_store, resume_on, verify
from tests.hosts.cluster import open_cluster

pytestmark = pytest.mark.full


@pytest.fixture
def cluster(tmp_path):
    def variant(cluster, node):
        files = {name: cluster.etcd.settings[f"etcd_{name}"] for name in ("certificate", "key")}
        authority = cluster.etcd.settings["authority"]
        return {
            "agent": {"tls": {"listen": f"{node.address}:443", "client_authority": authority, **files}},
            "cluster": {"url": f"https://{node.address}", "mutual_tls": True, **files},
            "folder": {"path": str(tmp_path / "first")},
        }

    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    with open_cluster(tmp_path, full=True, variant=variant) as cluster:
        yield cluster


@pytest.fixture
def nodes(cluster):
    return cluster.nodes


def test_a_sandbox_moves_through_a_folder_and_a_new_store_is_filled_afresh(cluster, nodes, tmp_path):
    a, b, c = nodes
    sandbox, keeper = kept_on(a)
    (left,) = sandbox.fork(timeout=3600)
    for each in (sandbox, left):
        pause_and_store(b, each)
    assert resume_on(c, sandbox).json()["clientID"] == c.id
    verify(keeper, b)
    assert not cluster.s3.keys()

    def move_to_the_second(node):
        node.reconfigure(**node.lasting_settings | {"folder": {"path": str(tmp_path / "second")}})

    usual = c.lasting_settings
    with pytest.raises(AssertionError, match="layers whose data is only in"):
        move_to_the_second(c)
    c.stop_agent(crash=True)
    c.reconfigure(**usual)
    cluster.wait_until_whole()
    sandbox.kill()
    for node in (a, b):
        move_to_the_second(node)
    cluster.wait_until_whole()
    (tmp_path / "first").rename(tmp_path / "gone")
    assert resume_on(b, left).json()["clientID"] == b.id
    verify(keeper, a, left.sandbox_id)
