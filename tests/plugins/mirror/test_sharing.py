"""Nodes read one layer through the engine, from a real registry or store and from each other."""

import errno
import hashlib
import random
import socket
import ssl
import threading
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest

from agentenv_host.plugin.blobs import FileBlob
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.images import Credentials
from agentenv_plugins.mirror import protocol
from agentenv_plugins.mirror.ring import Ring
from agentenv_plugins.mirror.tls import tls_context
from agentenv_plugins.s3.folder import FolderStore
from agentenv_plugins.ublk_overlaybd.chunk_source import key_of
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES
from tests.hosts.host import TIMEOUT_SCALE, eventually
from tests.images.oci import digest_of
from tests.images.registry import PASSWORD, USER
from tests.images.registry_proxy import Server
from tests.plugins.mirror.peers import LONG_S, SECRET, by_rank, identity, introduce
from tests.plugins.oci.access import open_source
from tests.plugins.ublk_overlaybd.lazy_layers import CONTENT
from tests.scenarios.shell import at_once

SHORT_S = 0.5 * TIMEOUT_SCALE


def flip(chunk):
    return chunk[:-1] + bytes([chunk[-1] ^ 1])


def in_order(peer):
    return peer.reads_right()


def scattered(peer):
    return all(at_once(peer.touches, random.Random(peer.id).sample(range(32), 32)))


@pytest.mark.parametrize("read", [in_order, scattered])
def test_five_nodes_at_once_take_little_more_from_the_registry_than_one(
    registry_proxy, blob, make_peer, make_cluster, read
):
    registry_proxy.passed.clear()
    assert read(make_peer().pull(blob))
    alone = registry_proxy.sent_bytes
    peers = make_cluster(5)
    for _ in range(2):  # the second time, the trackers name nodes that no longer have it
        registry_proxy.passed.clear()
        assert all(at_once(lambda peer: read(peer.pull(blob)), peers))
        assert 0.7 * alone < registry_proxy.sent_bytes <= 1.3 * alone
        for peer in peers:
            peer.store.delete([peer.layer_id])
    statuses = [peer.status for peer in peers]
    assert sum(each.bytes_from_peers for each in statuses) == sum(each.bytes_to_peers for each in statuses)
    assert [(each.failed_requests, each.wrong_chunks) for each in statuses] == [(0, 0)] * 5


def test_a_later_node_asks_the_registry_only_for_the_head_of_the_blob(registry_proxy, blob, make_cluster):
    first, second = make_cluster(2)
    assert first.pull(blob).reads_right()
    registry_proxy.passed.clear()
    assert second.pull(blob).reads_right()
    assert [length for *_, status, length in registry_proxy.passed if status == 206] == [8192]
    assert (second.status.bytes_from_origins, first.status.bytes_from_peers) == (0, 0)


def test_a_node_waits_for_a_peer_that_waits_for_the_registry(registry_proxy, blob, make_cluster):
    first, second = peers = [peer.pull(blob) for peer in make_cluster(2)]
    second.configure(timeout_s=2 * SHORT_S)
    introduce(peers)
    asked, release = threading.Event(), threading.Event()
    registry_proxy.interfere = lambda exchange: exchange.gives_blob and (asked.set(), release.wait(LONG_S))
    registry_proxy.passed.clear()

    def read_second():
        assert asked.wait(LONG_S)
        threading.Timer(3 * SHORT_S, release.set).start()  # longer than one request may take
        return second.touches(3)

    assert all(at_once(lambda read: read(), [lambda: first.touches(3), read_second]))
    assert (registry_proxy.downloads_of(blob.digest), second.status.failed_requests) == (1, 0)


def test_what_peers_hold_is_read_while_the_registry_is_down(registry_proxy, blob, make_cluster):
    first, second = (peer.pull(blob) for peer in make_cluster(2))
    assert first.touches(3, 2, 1)
    registry_proxy.interfere = lambda exchange: exchange.answer(503)
    assert second.touches(1, 2, 3)  # the last would bring chunk 4 with it
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
        second.touches(20)


async def test_a_layer_in_the_snapshot_store_is_shared_and_checked(packed, make_cluster, tmp_path):
    (tmp_path / "store").mkdir()
    await (store := FolderStore(tmp_path / "store")).start()
    store.put("layers/one", packed.chunks())
    blob = store.blob("layers/one", packed.digest, packed.size)
    first, second, third = (peer.pull(blob) for peer in make_cluster(3))
    assert first.reads_right()
    assert second.reads_right()
    assert (second.status.bytes_from_origins, second.status.bytes_from_peers >= len(CONTENT)) == (0, True)
    first.tamper = second.tamper = flip
    assert third.reads_right()
    assert (third.status.bytes_from_peers, third.status.wrong_chunks) == (0, 2)


def test_a_layer_without_digests_is_neither_asked_for_nor_served(push, packed, make_cluster, tmp_path):
    content = b"".join(packed.chunks())
    (tmp_path / "old").write_bytes(content := content[: content.rindex(b"agentenv.chunk-digests.1")] + bytes(1024))
    with (tmp_path / "old").open("rb") as old:
        blob = push(FileBlob(old.fileno(), 0, len(content), digest_of(content)))
    for peer in make_cluster(2):
        assert peer.pull(blob).touches(1)
        assert (peer.status.bytes_from_peers, peer.cache.held(peer.key, 1)) == (0, None)


# Peers that fail.


def test_a_liar_is_found_out_and_asked_no_more(blob, make_cluster):
    liar, honest, reader = (peer.pull(blob) for peer in make_cluster(3))
    assert liar.reads_right()
    assert honest.reads_right()
    liar.tamper = flip
    assert reader.touches(1)
    assert (reader.status.wrong_chunks, reader.status.bytes_from_origins) == (1, 0)
    assert reader.reads_right()
    assert reader.status.wrong_chunks == 1


def test_a_lie_about_the_indexes_does_not_fail_the_pull(blob, make_cluster):
    liar, reader = make_cluster(2)
    liar.pull(blob).tamper = flip
    assert reader.pull(blob).status.wrong_chunks == 1
    assert reader.reads_right()


def test_a_chunk_that_is_damaged_on_a_peers_disk_is_not_sent(blob, make_cluster):
    first, second = (peer.pull(blob) for peer in make_cluster(2))
    assert first.touches(1)
    (path,) = first.folder.glob("chunks/*/1")
    path.write_bytes(flip(path.read_bytes()))
    assert second.touches(1)
    assert (second.status.bytes_from_origins, second.status.wrong_chunks) == (CHUNK_BYTES, 0)


def test_nodes_that_die_during_a_burst_fail_no_read(registry_proxy, blob, make_cluster):
    peers = by_rank([peer.pull(blob) for peer in make_cluster(5)])
    doomed, once = peers[:2], threading.Lock()
    assert all(peer.touches(*range(0, 32, 3)) for peer in doomed)
    registry_proxy.interfere = lambda _: once.acquire(blocking=False) and [peer.stop() for peer in doomed]
    assert all(at_once(in_order, peers[2:]))
    assert [peer.status.port for peer in doomed] == [None, None]
    assert all(peer.status.failed_requests for peer in peers[2:])


def test_the_nodes_agree_on_the_next_tracker(registry_proxy, blob, make_cluster):
    tracker, *others = by_rank([peer.pull(blob) for peer in make_cluster(4)])
    tracker.stop()
    registry_proxy.passed.clear()
    assert all(at_once(lambda peer: peer.touches(1), others))
    assert registry_proxy.downloads_of(blob.digest) == 1


def _reply(status, body=b"", length=None, more=b""):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n%s\r\n%s" % (status, length or len(body), more, body)


ANSWERS = {
    "silence": b"",
    "no HTTP": b"\0\1\2\r\n\r\n",
    "an error": _reply(500),
    "a redirect": _reply(307, more=b"Location: /again\r\n"),
    "always about to have it": _reply(202),
    "half a body": _reply(200, b"half", length=8),
    "too long": _reply(200, length=1 << 40),
    "no length": b"HTTP/1.1 200 OK\r\n\r\n",
    "deep JSON": _reply(200, b"[" * 10_000),
    "zeros": _reply(200, bytes(CHUNK_BYTES)),
}


class BadPeer(Server):
    """It has the secret, and gives one answer to every request."""

    def __init__(self, answer):
        super().__init__([listener := socket.create_server(("127.0.0.1", 0))])
        self.url, self.answer, self.asked = f"https://127.0.0.1:{listener.getsockname()[1]}", answer, []

    def _handle(self, connection):
        with tls_context(identity(SECRET), for_server=True).wrap_socket(connection, server_side=True) as secure:
            while request := secure.recv(65536):
                self.asked.append(request.split()[0])
                secure.sendall(self.answer)


@pytest.mark.parametrize("role", ["tracker", "holder"])
@pytest.mark.parametrize("answer", ANSWERS)
def test_a_bad_answer_costs_one_fetch_some_time_and_nothing_else(blob, make_cluster, answer, role):
    peers = by_rank([peer.pull(blob) for peer in make_cluster(3)])
    (tracker, holder, reader), replaced = peers, peers[role == "holder"]
    assert holder.touches(1, 5)
    with BadPeer(ANSWERS[answer]) as bad:
        urls = {tracker.id: tracker.url, holder.id: holder.url} | {replaced.id: bad.url}
        reader.configure(timeout_s=SHORT_S, patience_s=2 * SHORT_S, peers=urls)
        assert reader.touches(1)
        assert set(bad.asked) == {b"PUT" if role == "tracker" else b"GET"}
        assert reader.status.failed_requests + reader.status.wrong_chunks == 1
        assert reader.touches(5)
        assert reader.status.failed_requests + reader.status.wrong_chunks == 1


def test_a_tracker_cannot_send_a_node_to_a_stranger(blob, make_cluster):
    tracker, reader = by_rank([peer.pull(blob) for peer in make_cluster(2)])
    with BadPeer(_reply(404)) as stranger:
        claim = b'{"ticket": 1, "holders": [["%s"]]}' % stranger.url.encode()
        with BadPeer(_reply(200, claim)) as bad:
            reader.configure(peers={tracker.id: bad.url})
            eventually(lambda: reader.status.peers == 1, LONG_S)
            assert reader.touches(1)
    assert (bad.asked, stranger.asked) == ([b"PUT"], [])


# Who may read.


def ask(peer, path, context, scheme="https"):
    return httpx.get(peer.url.replace("https", scheme) + path, verify=context, timeout=LONG_S, trust_env=False)


def test_only_the_clusters_secret_opens_a_mirror(blob, make_peer):
    peer = make_peer().pull(blob)
    assert peer.touches(1)
    path, member = protocol.chunk_path(peer.key, 1, 1, 0), tls_context(identity(SECRET), for_server=False)
    assert ask(peer, path, member).content == CONTENT[CHUNK_BYTES - 4096 :][:CHUNK_BYTES]
    assert [ask(peer, each, member).status_code for each in ("/", "/v1/chunks/..", f"{path}x")] == [400] * 3

    without, other = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tls_context(identity(b"other"), for_server=False)
    for context, scheme in ((without, "https"), (other, "https"), (without, "http")):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with pytest.raises(httpx.TransportError):
            ask(peer, path, context, scheme)
    assert peer.status.bytes_to_peers == CHUNK_BYTES


def test_a_node_with_another_secret_neither_gives_nor_gets(blob, make_peer):
    introduce(peers := [make_peer(), make_peer(b"other")])
    for peer in peers:
        assert peer.pull(blob).reads_right()
    assert [(peer.status.bytes_from_peers, peer.status.bytes_to_peers) for peer in peers] == [(0, 0)] * 2


def test_connections_that_never_shake_hands_are_closed(make_peer):
    (peer := make_peer()).configure(timeout_s=SHORT_S)
    with socket.create_connection(("127.0.0.1", peer.status.port), LONG_S) as idle, suppress(ConnectionResetError):
        assert idle.recv(1) == b""


def test_an_image_that_claims_anothers_digest_gets_nothing_from_peers(registry_proxy, blob, make_cluster, tmp_path):
    owner, other = make_cluster(2)
    source, name = open_source(registry_proxy, tmp_path), f"{registry_proxy.address}/remote:1"
    assert owner.pull(source.fetch(name, Credentials(USER, PASSWORD)).layers[0].blob).reads_right()
    with registry_proxy.registry.on_loopback() as elsewhere:
        (tmp_path / "elsewhere").mkdir()
        there = open_source(elsewhere, tmp_path / "elsewhere").fetch(f"{elsewhere.address}/remote:1", None)
        for same_digest in (blob, there.layers[0].blob):  # without that password, and from another registry
            assert other.pull(same_digest).touches(1)
    assert owner.status.bytes_to_peers == 0


# The agent's setup.


def test_a_port_that_is_taken_is_tried_again_and_reads_go_on_meanwhile(blob, make_peer):
    peer = make_peer().pull(blob)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(HostError, match="cannot listen on"):
            peer.configure(port=(port := taken.getsockname()[1]))
        assert (peer.files.read_status().port, peer.touches(1)) == (None, True)
    assert peer.status.port == port


def test_the_keys_that_nodes_must_agree_on_never_change(blob):

    address = replace(blob.address, server="registry", digest="sha256:0", size=1)
    assert key_of(address, 2) == hashlib.sha256(b'["oci", "registry", "sha256:0", 1, 2]').hexdigest()
    assert "".join(Ring("abcde").trackers("key", 7)) == "ecdab"
    assert hashlib.sha256(identity(SECRET).encode()).hexdigest()[:16] == "9f003fd283810f72"
