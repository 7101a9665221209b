"""Each call that an operation makes is failed or cancelled in turn, or is the last that the agent makes."""

from collections import Counter

import pytest

from tests.orchestration.atomicity import perform
from tests.orchestration.census import assert_nothing_is_left
from tests.orchestration.contents import write
from tests.orchestration.in_memory.calls import Fault, Kind, can_happen
from tests.orchestration.operations import (
    Create,
    Fork,
    Hibernate,
    Kill,
    Pause,
    Request,
    Resume,
    RollBack,
    Snapshot,
    drive,
)


def running(sim, **options):
    """Booted, which is quicker here than capturing the shared guest again."""
    write(sim, sandbox_id := sim.do(Create(boot=True, **options)))
    return sandbox_id


def after(sim, operation, **options):
    sim.do(operation(sandbox_id := running(sim, **options)))
    return sandbox_id


def changed_since_a_snapshot(sim, **options):
    write(sim, sandbox_id := after(sim, Snapshot, **options))
    return sandbox_id


def create_on_the_shared_guest(sim):
    sim.prepare()
    return Create(disk_mib=2, drives=(drive("/read", read_only=True), drive("/write")))


def create_from_a_snapshot(sim, *stages):
    """With a spare that has reached the first `stages`, and that is replaced afterwards."""
    sim.configure("pool", **{stage: int(stage in stages) for stage in ("slots", "vmms", "loaded")})
    after(sim, Snapshot)
    for _ in range(2 * ("loaded" in stages)):
        sim.do(Create("saved"))
    sim.settle()
    assert sum(sim.agent.node.pool.counts) == len(stages)
    return Create("saved", online=False)


def create_from_a_wrong_load(sim):
    create = create_from_a_snapshot(sim, "slots", "vmms", "loaded")
    write(sim, sandbox_id := next(iter(sim.records())))
    sim.do(Snapshot(sandbox_id))
    sim.configure("pool", slots=0)
    return create


def kill_that_leaves_a_spare(sim):
    sim.configure("pool", slots=1, vmms=0)
    return Kill(running(sim))


def create_in_a_used_slot(sim):
    create = create_from_a_snapshot(sim, "slots")
    sim.do(Kill(sim.do(Create("saved"))))
    sim.settle()
    sim.do(Create("saved"))  # which takes the spare that is older
    return create


def resume_in_a_waiting_vmm(sim):
    sim.configure("pool", slots=1, vmms=1, loaded=0)
    return Resume(after(sim, Pause))


def resume_with_a_patch(sim):
    write(sim, sandbox_id := sim.do(Create()))
    sim.do(Pause(sandbox_id))
    return Resume(sandbox_id)


CASES = {
    "create that boots the shared guest": lambda sim: Create(),
    "create on the shared guest, with more disks": create_on_the_shared_guest,
    "create": create_from_a_snapshot,
    "create from a spare slot": lambda sim: create_from_a_snapshot(sim, "slots"),
    "create from a waiting VMM": lambda sim: create_from_a_snapshot(sim, "slots", "vmms"),
    "create from a loaded VMM": lambda sim: create_from_a_snapshot(sim, "slots", "vmms", "loaded"),
    "create from a wrong load": create_from_a_wrong_load,
    "create in a used slot": create_in_a_used_slot,
    "fork": lambda sim: Fork(running(sim)),
    "pause": lambda sim: Pause(changed_since_a_snapshot(sim)),
    "pause without memory": lambda sim: Pause(running(sim), memory=False),
    "resume": lambda sim: Resume(after(sim, Pause)),
    "resume in a waiting VMM": resume_in_a_waiting_vmm,
    "resume with a patch": resume_with_a_patch,
    "snapshot": lambda sim: Snapshot(changed_since_a_snapshot(sim, drives=(drive("/write"),))),
    "rollback": lambda sim: RollBack(changed_since_a_snapshot(sim)),
    "hibernate": lambda sim: Hibernate(running(sim)),
    "wake": lambda sim: Request(after(sim, Hibernate)),
    "kill": lambda sim: Kill(running(sim)),
    "kill that leaves a spare": kill_that_leaves_a_spare,
}
each_case = pytest.mark.parametrize("case", CASES)


def prepared(sim, case):
    operation = CASES[case](sim)
    sim.settle()
    sim.calls.made.clear()
    return operation


def faults_of(sim, case, kind):
    """One for each call of an undisturbed run, and of the work that it leaves to the background."""
    perform(sim, prepared(sim, case))
    counts = Counter(sim.calls.made)
    assert_nothing_is_left(sim)
    sites = [(call, operation, skip) for (operation, call), count in counts.items() for skip in range(count)]
    assert len(sites) >= 8
    return [Fault(kind, *site) for site in sites if can_happen(kind, site[0])]


def check_each(sim, case, kind, then=None):
    for fault in faults_of(sim, case, kind):
        print(fault)  # the last one printed is the one that failed
        operation, count_before = prepared(sim, case), len(sim.records())
        sim.calls.armed.append(fault)
        perform(sim, operation, then=then)
        assert not sim.calls.armed
        if kind is Kind.CRASH and isinstance(operation, Fork):
            assert len(sim.records()) - count_before in (0, operation.count)
        check_it_still_works(sim, operation.sandbox_id)
        assert_nothing_is_left(sim)


def check_it_still_works(sim, sandbox_id):
    """A capture that was given up has taken the dirty pages, and the next must still be whole."""
    if state := sim.states().get(sandbox_id):
        perform(sim, {"running": Pause, "paused": Resume, "hibernated": Request}[state](sandbox_id))


@each_case
@pytest.mark.parametrize("kind", [Kind.FAIL, Kind.FAIL_AFTER, Kind.CANCEL_AFTER])
def test_a_call_that_fails_or_is_cancelled_leaves_the_operation_whole_or_absent(sim, case, kind):
    check_each(sim, case, kind)


@each_case
def test_so_does_a_crash_after_any_call(sim, case):
    check_each(sim, case, Kind.CRASH)


@each_case
@pytest.mark.parametrize("kind", [Kind.FAIL, Kind.CANCEL])
def test_the_next_agent_finishes_the_cleanup_of_one_that_crashes_before_it_can_retry(sim, case, kind):
    def crash(tasks):
        sim.finish(*tasks)
        sim.settle()
        sim.crash()

    check_each(sim, case, kind, then=crash)


@each_case
def test_an_operation_is_finished_for_a_client_that_has_left(sim, case):
    operation = prepared(sim, case)
    perform(sim, operation)
    undisturbed = Counter(sim.calls.made), sorted(sim.states().values())
    assert_nothing_is_left(sim)

    client = sim.begin(prepared(sim, case).run, sim.agent)
    sim.wait(0.001)
    assert client.cancel()
    sim.wait(1)
    assert (Counter(sim.calls.made), sorted(sim.states().values())) == undisturbed
