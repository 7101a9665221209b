"""Today's code reads every value that the release stored."""

import hashlib
import json
import uuid

import pytest

from tests.released import internals
from tests.released.home import ENDINGS_KEPT_S, STORE, unpack, without_additions
from tests.released.listings import released

EXPECTED = released("home")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
async def tables(home, tmp_path):
    (config := tmp_path / "config.toml").write_text(f"sandboxes.endings_kept_s = {ENDINGS_KEPT_S}")
    async with internals.open_tables(home, STORE, config) as tables:
        yield tables


def assert_whole(found, expected):
    assert without_additions(found, expected) == expected


@pytest.mark.parametrize("table", EXPECTED["tables"])
async def test_each_table_has_every_value(tables, table):
    expected = EXPECTED["tables"][table]
    assert_whole(await getattr(tables, table)(list(expected)), expected)


async def test_the_upgrade_counts_what_the_release_stored(tables):
    await tables.check_bookkeeping()


def test_the_small_files_have_their_values(home):
    assert_whole(internals.read_small_files(home), EXPECTED["small_files"])


def test_the_last_revision_of_etcd_is_remembered(home):
    cluster_id = EXPECTED["small_files"]["cluster_id"]
    assert internals.accepts_etcd_revision(home, cluster_id, 1234)
    assert not internals.accepts_etcd_revision(home, cluster_id, 1233)


@pytest.mark.parametrize("name", EXPECTED["disks"])
def test_each_stack_of_layers_has_its_bytes(home, name):
    disk = EXPECTED["disks"][name]
    assert hashlib.sha256(internals.read_disk(home, disk["sealed"], disk["open"])).hexdigest() == disk["sha256"]


def test_lazy_layers_lead_to_their_registry_and_bucket(home):
    """Opening a blob sends no request."""
    expected = EXPECTED["blob_addresses"]
    assert_whole({layer_id: internals.blob_address(home, layer_id).open().address for layer_id in expected}, expected)


def test_the_store_has_its_snapshots_and_sweeps():
    expected = EXPECTED["stored_snapshots"]
    assert_whole({name: internals.read_stored_snapshot(STORE, name) for name in expected}, expected)
    assert_whole(internals.read_sweeps(STORE), EXPECTED["sweeps"])


def test_another_node_reads_the_bytes_of_each_stored_layer(tmp_path):
    found = {}
    for key in EXPECTED["stored_layers"]:
        (other := tmp_path / "other").mkdir(exist_ok=True)
        internals.take_stored_layer(STORE, key, other, layer_id := str(uuid.uuid4()))
        found[key] = hashlib.sha256(internals.read_disk(other, [layer_id])).hexdigest()
    assert found == EXPECTED["stored_layers"]


async def test_a_collection_in_the_store_takes_only_what_the_release_had_doomed(tables):
    def objects():
        return {str(path.relative_to(STORE)) for path in STORE.rglob("*") if path.is_file()}

    before = objects()
    await tables.collect_in_store()
    ((pin, key),) = [(name, pin["key"]) for name, pin in EXPECTED["tables"]["pins"].items() if pin["doomed"]]
    assert before - objects() == {pin, key}


def test_etcd_has_every_value(tmp_path):
    assert_whole(internals.read_etcd("farm", json.loads((tmp_path / "etcd.json").read_text())), EXPECTED["etcd"])
