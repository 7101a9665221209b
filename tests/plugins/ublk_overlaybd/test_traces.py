"""Nodes that share traces through a real registry. The tests run the background work themselves."""

import json
import uuid

import pytest

from agentenv_host.plugin.images import Credentials
from agentenv_plugins.s3.folder import FolderStore
from agentenv_plugins.ublk_overlaybd import prefetch, traces
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES
from agentenv_plugins.ublk_overlaybd.prefetch import Prefetcher
from agentenv_plugins.ublk_overlaybd.trace_writer import TraceWriter
from tests.images.registry import PASSWORD, USER
from tests.plugins.oci.access import open_source
from tests.plugins.ublk_overlaybd.lazy_layers import Reader, forge


class Node(Reader):
    def __init__(self, folder, blob):
        super().__init__(folder, blob)
        self.switch, self.background = folder / "switch", []
        self.switch.touch()
        self.writer = TraceWriter(self.switch)
        self.cache.miss_listeners += [Prefetcher(self.cache, self.background.append).note_miss, self.writer.note_miss]

    def prefetch(self):
        while self.background:
            self.background.pop(0)()

    def settle(self):
        for _ in range(2):
            self.writer.write_settled()


@pytest.fixture
def new_node(blob, tmp_path):
    return lambda blob=blob: Node(tmp_path / str(uuid.uuid4()), blob)


def writes(registry_proxy):
    return [path for method, path, *_ in registry_proxy.passed if method in ("PUT", "POST")]


def complaints(caplog):
    return [record for record in caplog.records if record.name.startswith("agentenv_plugins.ublk_overlaybd")]


@pytest.mark.parametrize(
    ("trace", "runs"),
    [
        ([], []),
        ([9, 1, 0, 4, 8], [[8, 9], [0, 1, 4]]),
        ([20, *range(20)], [[16, 17, 18, 19, 20], list(range(16))]),
    ],
)
def test_neighbours_are_joined_and_the_earliest_read_comes_first(trace, runs):
    assert traces.runs_of(trace) == runs


def test_a_trace_grows_until_it_is_full():
    full = traces.extended([7, 3], range(5000))
    assert (full[:6], len(full)) == ([7, 3, 0, 1, 2, 4], traces.MAX_CHUNKS)
    assert traces.extended(full, [4999]) == full == traces.decode(traces.encode(full), 5000)


def test_a_second_node_fetches_ahead_what_the_first_read_in_few_requests(registry_proxy, new_node):
    first, second = new_node(), new_node()
    assert first.touches(30, 10, 11, 12, 13, 16, 2)  # 13 comes with 12, and causes no miss
    first.settle()

    assert second.touches(30)
    registry_proxy.passed.clear()
    second.prefetch()
    assert second.cached() == {30, 10, 11, 12, 13, 16, 2}
    assert second.touches(10, 11, 12, 13, 16, 2)
    assert [round(length / CHUNK_BYTES) for *_, length in registry_proxy.passed] == [0, 7, 1]


def test_a_trace_is_written_when_reads_settle_and_only_if_they_add_to_it(registry_proxy, blob, new_node):
    first, second = new_node(), new_node()
    for chunk in (9, 5):
        assert first.touches(chunk)
        first.writer.write_settled()
    assert blob.read_trace() == ""
    first.writer.write_settled()
    assert blob.read_trace() == "1:9,5"

    registry_proxy.passed.clear()
    assert second.touches(5)
    second.settle()
    first.settle()
    assert writes(registry_proxy) == []
    assert second.touches(20)
    second.settle()
    assert blob.read_trace() == "1:9,5,20"


def test_nothing_is_written_unless_the_setting_allows_it(registry_proxy, new_node):
    (node := new_node()).switch.unlink()
    registry_proxy.passed.clear()
    assert node.touches(1)
    node.settle()
    assert writes(registry_proxy) == []


def test_a_password_that_came_with_a_request_writes_nothing(registry_proxy, new_node, tmp_path, caplog):
    image = open_source(registry_proxy, tmp_path).fetch(
        f"{registry_proxy.address}/remote:1", Credentials(USER, PASSWORD)
    )
    registry_proxy.passed.clear()
    node = new_node(image.layers[0].blob)
    assert node.touches(1)
    node.settle()
    assert (writes(registry_proxy), caplog.text.count("used only for reading")) == ([], 1)


def test_a_registry_that_refuses_writes_costs_one_line_of_the_log(registry_proxy, new_node, caplog):
    node = new_node()
    registry_proxy.interfere = lambda exchange: exchange.method != "GET" and exchange.answer(403)
    for chunk in (1, 7):
        assert node.touches(chunk)
        node.settle()
    assert caplog.text.count("cannot write the trace") == 1


def test_a_layer_in_the_snapshot_store_has_no_trace_and_no_complaint(new_node, packed, tmp_path, caplog):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/layer").write_bytes(b"".join(packed.chunks()))
    node = new_node(FolderStore(tmp_path / "store").blob("layer", packed.digest, packed.size))
    assert node.touches(1)
    node.prefetch()
    node.settle()
    assert (node.cached(), complaints(caplog)) == ({1}, [])


HOSTILE = {
    "out of range": json.dumps({"annotations": {"agentenv.trace": "1:3,33"}}),
    "negative": json.dumps({"annotations": {"agentenv.trace": "1:-1"}}),
    "too long": json.dumps({"annotations": {"agentenv.trace": "1:3" + ",3" * traces.MAX_CHUNKS}}),
    "newer": json.dumps({"annotations": {"agentenv.trace": "2:3"}}),
    "no text": json.dumps({"annotations": {"agentenv.trace": [3]}}),
    "nested": "[" * 100_000,
}


def test_a_hostile_trace_is_neither_followed_nor_overwritten(registry_proxy, new_node, caplog):
    for name, manifest in HOSTILE.items():
        registry_proxy.interfere = lambda exchange, manifest=manifest: (
            "/manifests/" in exchange.path and exchange.answer(200, manifest.encode())
        )
        registry_proxy.passed.clear()
        caplog.clear()
        node = new_node()
        assert node.touches(1)
        node.prefetch()
        node.settle()
        assert (node.cached(), writes(registry_proxy)) == ({1}, []), name
        assert [(record.levelname, bool(record.exc_info)) for record in complaints(caplog)] == [("WARNING", False)] * 2


def test_a_trace_fills_at_most_a_quarter_of_the_cache(blob, new_node):
    blob.write_trace(traces.encode(range(32, 0, -1)))
    (node := new_node()).cache.set_limit(12 * CHUNK_BYTES)
    assert node.touches(0)
    node.prefetch()
    assert node.cached() == {0, 32, 31, 30}


def test_a_forged_chunk_that_is_fetched_ahead_is_not_cached(registry_proxy, blob, new_node):
    blob.write_trace("1:5,6")
    node = new_node()
    assert node.touches(0)
    registry_proxy.interfere = lambda exchange: exchange.gives_blob and forge(exchange)
    node.prefetch()
    assert node.cached() == {0, 6}


def test_a_failed_prefetch_stops_and_leaves_the_chunks_to_their_readers(registry_proxy, blob, new_node, caplog):
    blob.write_trace("1:5,15,25")
    node = new_node()
    assert node.touches(0)
    registry_proxy.interfere = lambda exchange: exchange.gives_blob and exchange.answer(403)
    node.prefetch()
    registry_proxy.interfere = lambda _: None
    assert node.touches(5, 15)
    assert (caplog.text.count("cannot follow the trace"), node.cached()) == (1, {0, 5, 15})


def test_a_deleted_layer_is_not_fetched_ahead(registry_proxy, blob, new_node):
    blob.write_trace("1:5")
    node = new_node()
    assert node.touches(0)
    node.store.delete([node.id])
    registry_proxy.passed.clear()
    node.prefetch()
    assert (registry_proxy.downloads_of(blob.digest), node.cached()) == (0, set())


def test_a_trace_is_read_again_only_after_a_while(blob, new_node, monkeypatch):
    monkeypatch.setattr(prefetch, "REPEAT_AFTER_S", float("inf"))
    node = new_node()
    assert node.touches(0)
    node.prefetch()
    blob.write_trace("1:20")
    assert node.touches(5)
    node.prefetch()
    assert node.cached() == {0, 5}
    monkeypatch.setattr(prefetch, "REPEAT_AFTER_S", 0)
    assert node.touches(10)
    node.prefetch()
    assert node.cached() == {0, 5, 10, 20}
