"""Which starts wait for room, which are refused, and what each holds meanwhile."""

import pytest

from agentenv_host.plugin.errors import CapacityError, HostError, InvalidError
from tests.orchestration.atomicity import perform
from tests.orchestration.census import assert_all_accounted_for
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.in_memory.state import MEMORY_BYTES
from tests.orchestration.operations import Create, Fork, Hibernate, Kill, Pause, Request, Resume, RollBack, Snapshot
from tests.orchestration.simulation import PARALLEL_STARTS


def begin(sim, operation):
    """And lets it get as far as it can."""
    task = sim.begin(operation.run, sim.agent)
    sim.wait(0.5)
    return task


def test_a_create_waits_for_room_without_a_slot_and_starts_when_there_is_some(sim, sandbox):
    sim.configure("capacity", max_vms=1)
    creating = begin(sim, Create())
    assert (creating.done(), sim.agent.node.admission.waiting_count, len(sim.slots())) == (False, 1, 1)
    sim.do(Kill(sandbox))
    assert {sim.finish(creating): "running"} == sim.states()


def test_it_is_refused_after_max_wait_s_and_is_never_published(sim, sandbox):
    sim.configure("capacity", max_vms=1, max_wait_s=5)
    started_at, count = sim.clock.now, len(sim.transitions())
    with pytest.raises(CapacityError, match="max_vms"):
        sim.do(Create())
    assert 5 <= sim.clock.now - started_at < 7
    assert len(sim.transitions()) == count


def test_a_full_queue_refuses_at_once(sim, sandbox):
    sim.configure("capacity", max_vms=1, max_waiting=1)
    first, second = begin(sim, Create()), begin(sim, Create())
    assert "max_waiting" in str(second.exception())
    sim.do(Kill(sandbox))
    assert sim.finish(first) in sim.states()


def test_no_more_start_at_once_than_parallel_starts(sim, sandbox):
    sim.calls.slow_s["envd.greet"] = 10
    tasks = [begin(sim, Create()) for _ in range(PARALLEL_STARTS + 2)]
    assert (len(sim.host.units), sim.agent.node.admission.waiting_count) == (1 + PARALLEL_STARTS, 2)
    assert {sandbox, *map(sim.finish, tasks)} == sim.states().keys()


@pytest.mark.parametrize("call", ["vmm.restore", "database.save_records"])
def test_a_create_that_fails_gives_back_its_turn(sim, sandbox, call):
    for _ in range(PARALLEL_STARTS):
        sim.calls.armed.append(Fault(Kind.FAIL, call))
        with pytest.raises(HostError):
            sim.do(Create())
    assert not sim.agent.node.admission.is_saturated
    assert sim.do(Create()) in sim.states()


def test_a_wake_goes_ahead_of_a_create_that_came_first(sim, sandbox):
    sim.do(Hibernate(sandbox))
    other = sim.do(Create())
    sim.configure("capacity", max_vms=1)
    creating, waking = begin(sim, Create()), begin(sim, Request(sandbox))
    sim.do(Kill(other))
    sim.finish(waking)
    with pytest.raises(CapacityError):
        sim.finish(creating)
    assert sim.states() == {sandbox: "running"}


def test_a_rollback_keeps_its_place_on_a_full_host(sim, sandbox):
    sim.do(Snapshot(sandbox))
    sim.configure("capacity", max_vms=1)
    creating = begin(sim, Create())
    sim.do(RollBack(sandbox))
    with pytest.raises(CapacityError):
        sim.finish(creating)
    assert sim.states() == {sandbox: "running"}


@pytest.mark.parametrize("call", ["supervisor.end", "vmm.disconnect", "vmm.restore"])
def test_a_rollback_that_fails_gives_up_that_place(sim, sandbox, call):
    sim.do(Snapshot(sandbox))
    sim.calls.armed.append(Fault(Kind.FAIL, call))
    (attempt,) = perform(sim, RollBack(sandbox))
    assert (type(attempt.error), sim.agent.node.admission.capacity().vm_count) == (HostError, 0)


def test_a_fork_starts_as_many_children_as_fit(sim, sandbox):
    sim.configure("capacity", max_vms=3)
    assert [type(child) for child in sim.do(Fork(sandbox, 4))] == [str, str, CapacityError, CapacityError]
    assert_all_accounted_for(sim)


def test_a_resume_that_is_refused_stays_paused(sim, sandbox):
    sim.do(Pause(sandbox))
    sim.do(Create())
    sim.configure("capacity", max_vms=1)
    (attempt,) = perform(sim, Resume(sandbox))
    assert (type(attempt.error), sim.states()[sandbox]) == (CapacityError, "paused")


@pytest.mark.parametrize(
    ("field", "value", "lack"),
    [("other_bytes", MEMORY_BYTES * 92 // 100, "MiB of memory are free"), ("disk_free", 1 << 20, "min_free_disk_mib")],
)
def test_a_host_that_is_short_refuses_new_sandboxes_but_wakes_those_that_it_has(sim, sandbox, field, value, lack):
    sim.do(Hibernate(sandbox))
    setattr(sim.host, field, value)
    sim.wait(2)
    with pytest.raises(CapacityError, match=lack):
        sim.do(Create())
    sim.do(Request(sandbox))
    assert sim.states() == {sandbox: "running"}


def test_one_that_could_never_fit_does_not_wait(sim):
    sim.configure("capacity", memory_mib=256, memory_overcommit=1)
    with pytest.raises(InvalidError, match="too large"):
        sim.do(Create())


def test_those_that_wait_are_refused_when_the_agent_stops(sim, sandbox):
    sim.configure("capacity", max_vms=1, max_wait_s=3600)
    creating = begin(sim, Create())
    sim.stop()
    sim.start()
    assert (type(creating.exception()), sim.states()) == (CapacityError, {sandbox: "running"})
