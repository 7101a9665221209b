"""A volume is usable on every node, has one writer among them all, and outlives a node or etcd's data."""

import pytest
from e2b import SandboxException
from e2b.exceptions import ServiceBusyException

from tests.cluster.clients import create_on, pause_and_store, resume_on, through
from tests.hosts.cluster import LOST_AFTER_S, firewalled, powered_off, statuses
from tests.scenarios.shell import at_once, run

pytestmark = pytest.mark.full

MOUNT = {"/mnt/data": "data"}


@pytest.fixture(autouse=True)
def _every_node_lets_go(cluster, nodes):
    yield
    cluster.wait_until_whole()
    nodes[0].clear()
    for node in nodes:
        node.wait(lambda: node.sql("SELECT key FROM kept_snapshots UNION SELECT key FROM volumes") == [], 60)  # noqa: B023


def read(node, volume, path="/note"):
    return volume.read_file(path, api_url=node.url)


def write(node, volume, text, path="/note"):
    volume.write_file(path, text, force=True, api_url=node.url)


def test_any_node_mounts_a_volume_and_serves_its_contents_and_only_one_sandbox_writes(nodes):
    def try_mount(node):
        try:
            return node, create_on(node, volume_mounts=MOUNT)
        except SandboxException as error:
            return None, str(error)

    a, b, c = nodes
    write(b, volume := a.volume("data"), "from b\n")
    outcomes = at_once(try_mount, nodes)
    ((home, writer),) = [each for each in outcomes if each[0]]
    assert ["409" in text and writer.sandbox_id in text for node, text in outcomes if not node] == [True, True]

    other, third = (node for node in nodes if node is not home)
    write(other, volume, large := "x" * 700_000, "/large")
    assert run(writer, "cd /mnt/data; wc -c <large; echo first >>note") == "700000\n"
    assert read(third, volume, "/large") == large
    pause_and_store(home, writer)
    assert read(other, volume) == "from b\nfirst\n"
    resume_on(third, writer).raise_for_status()
    run(writer := through(third, writer), "echo second >>/mnt/data/note")
    copy = other.volume("copy", fromVolume="data")
    run(writer, "echo third >>/mnt/data/note")
    writer.kill()

    readers = [create_on(node, volume_mounts=MOUNT, metadata={"agentenv.readOnlyVolumes": "data"}) for node in (a, c)]
    assert {run(reader, "cat /mnt/data/note") for reader in readers} == {"from b\nfirst\nsecond\nthird\n"}
    assert read(home, copy) == "from b\nfirst\nsecond\n"
    assert b.api("DELETE", f"/volumes/{volume.volume_id}").status_code == 409


def test_a_lost_node_keeps_its_volumes_until_it_is_back_or_they_are_released(cluster, nodes):
    a, b, _ = nodes
    volumes = {name: a.volume(name) for name in ("waited", "released", "unsent")}
    for volume in volumes.values():
        write(a, volume, "stored")
        assert read(b, volume) == "stored"
    writer = create_on(a, volume_mounts={"/mnt/waited": "waited", "/mnt/released": "released"})
    run(writer, "for name in waited released; do printf flushed >/mnt/$name/note; done; sync")
    with firewalled(a, "tcp dport 8333 reject with tcp reset"):
        for text in ("unsent", "unsent too"):
            write(a, volumes["unsent"], text)
        with powered_off(a):
            b.wait(lambda: b.api("GET", f"/sandboxes/{writer.sandbox_id}/ending").is_success, 4 * LOST_AFTER_S)
            with pytest.raises(SandboxException, match=writer.sandbox_id):
                create_on(b, volume_mounts={"/mnt/waited": "waited"})
            for name in ("released", "unsent"):
                b.agentenv("volume", "release", name)
                assert read(b, volumes[name]) == "stored"
                write(b, volumes[name], "anew")

    cluster.wait_until_whole()
    b.wait(lambda: not any(each["writer"] for each in b.api("GET", "/volumes").json()))
    for node in (a, b):
        assert [read(node, volume) for volume in volumes.values()] == ["flushed", "anew", "anew"]


def test_a_kill_while_etcd_is_down_loses_nothing_and_nor_does_the_loss_of_etcds_data(cluster, nodes):
    a, b, c = nodes
    volume, deleted = a.volume("data"), a.volume("deleted", sizeMB=16)
    b.api("DELETE", f"/volumes/{deleted.volume_id}").raise_for_status()
    a.wait(lambda: a.sql("SELECT count(*) FROM volumes") == [[1]], 60)
    (writer := create_on(b, volume_mounts=MOUNT)).files.write("/mnt/data/note", "kept")
    cluster.etcd.kill()
    try:
        writer.kill()
        with pytest.raises(ServiceBusyException, match="etcd"):
            volume.list("/", api_url=b.url)
        cluster.etcd.wipe()
    finally:
        cluster.etcd.start()
    c.wait(lambda: len(statuses(c)) == 3 and c.api("GET", "/volumes").json(), 60)
    b.wait(lambda: b.sql("SELECT * FROM volume_notes") == [], 60)
    assert [(each["name"], each["writer"]) for each in c.api("GET", "/volumes").json()] == [("data", None)]
    assert read(c, volume) == "kept"
