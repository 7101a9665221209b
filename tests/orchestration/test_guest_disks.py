"""Which disks a plugin is given for a sandbox, and for what it started from."""

import pytest

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.snapshots.compaction import MAX_DEPTH
from agentenv_host.state import metrics
from agentenv_host.vm.capture import LAST_SYNC_S, SYNC_S
from tests.orchestration.api import Api
from tests.orchestration.contents import view, write
from tests.orchestration.operations import Create, DeleteSnapshot, Fork, Hibernate, Kill, Pause, RollBack, Snapshot


class Reader:
    @hookimpl
    def agentenv_operations(self, disks):
        self.guests = disks.guests
        return []


@pytest.fixture
def plugins():
    return [Reader()]


@pytest.fixture
def read(sim, plugins):
    """What the sandbox's disk holds now, or held at its start."""

    async def values(sandbox_id, at_start):
        async with (guests := plugins[0].guests).lease() as lease:
            with metrics.operation("read"):  # only the calls of an operation are counted
                layers = await (guests.start_of if at_start else guests.of_sandbox)(sandbox_id, lease)
            return sim.storage.image_of(layers if at_start else layers.layers).values()

    assert Api(sim).call("GET", "/health").status == 200
    return lambda sandbox_id, at_start=False: sim.run(values, sandbox_id, at_start)


def disk_of(sim, sandbox_id):
    return view(sim).sandboxes[sandbox_id].contents.disk


@pytest.mark.parametrize("stop", [Pause, Hibernate])
def test_a_stopped_sandbox_has_synced_so_it_is_read_without_a_vm(sim, sandbox, read, stop):
    syncs = sim.calls.count("envd.sync")
    sim.do(stop(sandbox))
    assert sim.calls.count("envd.sync") == syncs + 1
    states, greetings = sim.states(), sim.calls.count("envd.greet")
    assert read(sandbox) == disk_of(sim, sandbox)
    assert (sim.states(), sim.calls.count("envd.greet")) == (states, greetings)


def test_a_slow_sync_holds_no_pause_up_and_is_made_up_for_in_a_copy(sim, sandbox, read):
    sim.calls.slow_s["envd.sync"] = 60
    pausing = sim.begin(Pause(sandbox).run, sim.agent)
    sim.wait(LAST_SYNC_S + 0.5)
    assert pausing.done()
    syncs = sim.calls.count("envd.sync")
    assert read(sandbox) == read(sandbox) == disk_of(sim, sandbox)
    assert (sim.states(), sim.calls.count("envd.sync")) == ({sandbox: "paused"}, syncs + 1)


def test_a_fork_starts_from_its_parent_through_compaction_and_its_own_rollbacks(sim, sandbox, read):
    start = disk_of(sim, sandbox)
    child = sim.do(Fork(sandbox))[0]
    write(sim, sandbox)
    assert read(child, at_start=True) == start
    sim.do(Snapshot(sandbox, template="other"))
    other = disk_of(sim, sandbox)
    sim.do(Kill(sandbox))
    for _ in range(2 * MAX_DEPTH):
        write(sim, child)
        assert read(child) == disk_of(sim, child) != start
    sim.do(Snapshot(child))
    sim.do(RollBack(child))
    sim.do(Pause(child, memory=False))
    sim.restart()
    assert Api(sim).call("GET", "/health").status == 200
    sim.settle()
    assert read(child, at_start=True) == start
    sim.do(RollBack(child, template="other"))
    assert read(child, at_start=True) == other


def test_a_start_that_was_not_synced_is_refused_once_its_memory_has_gone(sim, sandbox, read):
    sim.calls.slow_s["envd.sync"] = 2 * SYNC_S
    sim.do(Snapshot(sandbox))
    sim.calls.slow_s.clear()
    start, rollout = disk_of(sim, sandbox), sim.do(Create("saved"))
    sim.do(Pause(rollout))
    syncs = sim.calls.count("envd.sync")
    assert (read(rollout, at_start=True), sim.calls.count("envd.sync")) == (start, syncs + 1)
    sim.do(Kill(sandbox))
    sim.do(DeleteSnapshot("saved"))
    sim.wait(10)
    with pytest.raises(ConflictError, match="had not synced"):
        read(rollout, at_start=True)
