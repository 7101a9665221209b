"""Guests read lazy layers through the other nodes' block servers."""

import hashlib
import random
from contextlib import ExitStack

import pytest

from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES, encode_chunk
from tests.cluster.clients import create_on, through
from tests.hosts.cluster import powered_off
from tests.hosts.mirror import serving_all, status_of, wait_for_mirrors
from tests.images import stock
from tests.images.oci import layer
from tests.images.tars import member
from tests.scenarios.shell import at_once, run

FILE_BYTES = 4 << 20
FILES = {f"/data/{name}": random.Random(name).randbytes(FILE_BYTES) for name in "abc"}


@pytest.fixture
def registry(bare_registry, nodes):
    wait_for_mirrors(nodes)
    with serving_all(bare_registry, nodes) as proxy:
        yield proxy


@pytest.fixture
def image(registry, nodes):
    tars = registry.publish("shared:tars", stock.busybox().plus(layer(*(member(at[1:], FILES[at]) for at in FILES))))
    nodes[0].agentenv("template", "pull", tars)
    nodes[0].agentenv("template", "push", tars, lazy := f"{registry.address}/shared:lazy")
    registry.passed.clear()
    return lazy


def md5sums(*paths):
    return "".join(f"{hashlib.md5(FILES[path]).hexdigest()}  {path}\n" for path in paths)


def reads_right(sandbox, *paths):
    return run(sandbox, f"md5sum {' '.join(paths)}") == md5sums(*paths)


def test_nodes_that_start_one_image_at_once_fetch_it_from_the_registry_once(registry, image, nodes):
    assert all(at_once(lambda node: reads_right(create_on(node, image), *FILES), nodes))
    data = registry.registry.manifest("shared:lazy")["layers"][-1]
    sent = sum(length for _, path, _, length in registry.passed if path.endswith(data["digest"]))
    assert 3 * FILE_BYTES <= sent <= 1.3 * data["size"]


@pytest.mark.full
def test_a_snapshot_in_the_store_comes_from_a_node_that_has_read_it(nodes):
    a, b, c = nodes
    wait_for_mirrors(nodes)
    (sandbox := create_on(a)).files.write("/home/user/a", FILES["/data/a"])
    snapshot_id = sandbox.create_snapshot().snapshot_id
    for node in (b, c):
        before = status_of(node)
        assert run(create_on(node, snapshot_id), "md5sum /home/user/a")[:32] == md5sums("/data/a")[:32]
    c.wait(lambda: status_of(c).bytes_from_peers > before.bytes_from_peers + FILE_BYTES)
    assert status_of(c).wrong_chunks == before.wrong_chunks


@pytest.mark.full
def test_chunks_pass_between_nodes_whose_agents_are_dead(cluster, image, nodes):
    a, b, _ = nodes
    assert reads_right(create_on(a, image), "/data/b")
    sandbox = create_on(b, image)
    run(sandbox, "md5sum /bin/busybox")
    sandbox.commands.run(f"sleep {4 * b.scale:.0f}; md5sum /data/b >/sum.new; mv /sum.new /sum", background=True)
    with ExitStack() as undo:
        for node in nodes:
            node.stop_agent(crash=True)
            undo.callback(node.start_agent)
        before = status_of(b).bytes_from_peers
        b.wait(lambda: status_of(b).bytes_from_peers > before + FILE_BYTES / 2, 60, "chunks from the other node")
    cluster.wait_until_whole()
    assert run(through(b, sandbox), "until [ -e /sum ]; do sleep 1; done; cat /sum") == md5sums("/data/b")


@pytest.mark.full
def test_a_peer_that_lies_and_one_that_dies_cause_no_io_error(image, nodes):
    liar, doomed, reader = nodes
    for node, paths in ((liar, ["/data/a", "/data/b"]), (doomed, ["/data/b", "/data/c"])):
        with create_on(node, image) as sandbox:
            assert reads_right(sandbox, *paths)
    sandbox, before = create_on(reader, image), status_of(reader)
    for path in liar.home.glob("chunks/*/*"):
        if path.stat().st_size > CHUNK_BYTES:
            path.write_bytes(encode_chunk(b"!" * CHUNK_BYTES, int(path.name)))  # with checksums that are right
    with powered_off(doomed):
        assert reads_right(sandbox, *FILES)
    reader.wait(lambda: status_of(reader).wrong_chunks > before.wrong_chunks)
    reader.wait(lambda: status_of(reader).failed_requests > before.failed_requests)
    assert "I/O error" not in run(sandbox, "dmesg")
    for path in liar.home.glob("chunks/*/*"):  # some are of layers that later tests read
        path.unlink(missing_ok=True)
