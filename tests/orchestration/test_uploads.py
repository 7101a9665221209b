"""Which snapshots go to the store, and when."""

import pytest

from agentenv_host.cluster import uploader
from agentenv_host.plugin.errors import CapacityError, UnavailableError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_plugins.s3.folder import FolderStore
from tests.orchestration.api import Api
from tests.orchestration.contents import write
from tests.orchestration.operations import Create, Hibernate, Pause, Resume, Snapshot

DELAY_S = 30


class WatchedStore(FolderStore):
    def __init__(self, root):
        super().__init__(root)
        self.puts, self.is_down = [], False

    def put(self, key, chunks):
        if self.is_down:
            raise UnavailableError("the store is down")
        self.puts.append(key)
        super().put(key, chunks)

    @hookimpl
    def agentenv_store(self):
        return [self]

    @property
    def snapshot_ids(self):
        return [key.removeprefix("manifests/") for key in self.puts if key.startswith("manifests/")]


@pytest.fixture
def store(tmp_path):
    return WatchedStore(tmp_path)


@pytest.fixture
def plugins(store):
    return [store]


def paused(sim, sandbox_id):
    """Gives its snapshot's id."""
    sim.do(Pause(sandbox_id))
    return sim.records()[sandbox_id].snapshot_id


def test_100_pauses_that_resume_within_5_s_upload_nothing(sim, store, sandbox):
    for _ in range(100):
        write(sim, sandbox)
        sim.do(Pause(sandbox))
        sim.wait(5)
        assert Api(sim).call("GET", f"/sandboxes/{sandbox}").body["stored"] is False
        sim.do(Resume(sandbox))
    sim.wait(2 * DELAY_S)
    assert store.puts == []


@pytest.mark.parametrize("restart", [False, True])
def test_a_pause_that_lasts_is_uploaded(sim, store, sandbox, restart):
    snapshot_id = paused(sim, sandbox)
    sim.wait(DELAY_S - 2)
    if restart:
        sim.restart()
    sim.wait(1)
    assert store.puts == []
    sim.wait(3)
    assert store.snapshot_ids == [snapshot_id]


def test_a_reload_that_shortens_the_delay_applies_to_what_is_paused_already(sim, store, sandbox):
    snapshot_id = paused(sim, sandbox)
    sim.wait(10)
    sim.configure("store", upload_paused_after_s=0)
    sim.wait(2)
    assert store.snapshot_ids == [snapshot_id]


def test_a_long_hibernation_does_not_count_as_a_pause(sim, store, sandbox):
    sim.do(Hibernate(sandbox))
    sim.wait(2 * DELAY_S)
    sim.do(Pause(sandbox))
    sim.wait(5)
    assert store.puts == []


def test_waiting_for_a_sandbox_uploads_it_but_not_its_next_pause(sim, store, sandbox):
    snapshot_id = paused(sim, sandbox)
    assert Api(sim).call("GET", f"/sandboxes/{sandbox}?waitForStored=1").body["stored"]
    sim.do(Resume(sandbox))
    sim.do(Pause(sandbox))
    sim.wait(5)
    assert store.snapshot_ids == [snapshot_id]


def test_a_named_snapshot_goes_at_once_even_of_a_sandbox_that_has_just_paused(sim, store, sandbox):
    sim.do(Snapshot(sandbox, "running"))
    sim.wait(1)
    assert len(store.snapshot_ids) == 1
    snapshot_id = paused(sim, sandbox)
    sim.do(Snapshot(sandbox, "paused"))
    sim.wait(1)
    assert store.snapshot_ids[1:] == [snapshot_id]


def test_a_drain_uploads_what_it_pauses_and_what_was_paused(sim, store, sandbox):
    sim.do(Create())
    sim.do(Pause(sandbox))
    sim.run(sim.agent.node.drain)
    sim.wait(1)
    assert sorted(store.snapshot_ids) == sorted(record.snapshot_id for record in sim.records().values())


def test_a_resume_that_finds_the_host_full_uploads_the_sandbox(sim, store, sandbox):
    snapshot_id = paused(sim, sandbox)
    sim.configure("capacity", max_vms=1, max_wait_s=1)
    sim.do(Create())
    sim.wait(5)
    with pytest.raises(CapacityError):
        sim.do(Resume(sandbox))
    sim.wait(1)
    assert store.snapshot_ids == [snapshot_id]


def test_what_is_asked_for_overtakes_a_backlog_and_goes_once(sim, store):
    snapshot_ids = {(each := sim.do(Create())): paused(sim, each) for _ in range(4 * uploader.PARALLEL_SNAPSHOTS)}
    sim.calls.slow_s["storage.export_layer"] = 10
    sim.wait(DELAY_S + 2)
    assert Api(sim).call("GET", f"/sandboxes/{each}?waitForStored=200").body["stored"]
    sim.wait(300)
    assert sorted(store.snapshot_ids) == sorted(snapshot_ids.values())
    assert store.snapshot_ids.index(snapshot_ids[each]) <= uploader.PARALLEL_SNAPSHOTS


def test_asking_does_not_wait_out_the_backoff_of_an_outage_that_is_over(sim, store, sandbox):
    store.is_down = True
    sim.do(Pause(sandbox))
    sim.wait(DELAY_S + 70)
    store.is_down = False
    assert Api(sim).call("GET", f"/sandboxes/{sandbox}?waitForStored=1").body["stored"]
