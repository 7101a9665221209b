"""What an agent makes of the host that the last one left."""

from collections import Counter

import pytest

from agentenv_host.plugin.errors import ConflictError, HostError
from agentenv_host.plugin.sandboxes import Reason
from agentenv_host.plugin.supervisor import Exit
from tests.orchestration.atomicity import perform
from tests.orchestration.census import assert_all_accounted_for, assert_nothing_is_left, wait_for_retries
from tests.orchestration.contents import view, write
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.in_memory.vmm import InMemoryVmm
from tests.orchestration.operations import Create, Hibernate, Kill, Pause, Request, Resume, Snapshot
from tests.orchestration.simulation import CrashedError


def populate(sim):
    """A running, a paused and a hibernated sandbox, a snapshot of each, and spares at each stage, some used."""
    sim.configure("pool", slots=3, vmms=2, loaded=1)
    sim.prepare(own_capture=True)
    ids = [sim.do(Create()) for _ in range(3)]
    for number, (sandbox_id, operation) in enumerate(zip(ids, (Request, Pause, Hibernate), strict=True)):
        write(sim, sandbox_id)
        sim.do(Snapshot(sandbox_id, f"saved{number}"))
        write(sim, sandbox_id)
        sim.do(operation(sandbox_id))
    sim.settle()
    assert sim.agent.node.pool.counts == (4, 2, 1)
    return ids


def last_reason(sim):
    return sim.transitions()[-1].ending.reason


@pytest.mark.parametrize("end", ["stop", "crash"])
def test_sandboxes_outlive_the_agent_and_spares_do_not(sim, end):
    running, paused, hibernated = populate(sim)
    before, vmm = view(sim), sim.vmm_of(running)
    getattr(sim, end)()
    sim.start()
    assert (view(sim), sim.host.live_vmms()) == (before, [vmm])
    assert_all_accounted_for(sim)
    attempts = perform(sim, Pause(running), Resume(paused), Request(hibernated))
    assert [attempt.succeeded for attempt in attempts] == [True] * 3


def test_a_reboot_ends_only_those_that_ran(sim):
    running, *_ = populate(sim)
    before = view(sim)
    del before.sandboxes[running]
    sim.reboot()
    assert (view(sim), sim.slots(), last_reason(sim)) == (before, {}, Reason.NODE_LOST)


def test_a_stop_waits_for_the_operations_under_way(sim, sandbox):
    sim.calls.slow_s |= {"vmm.capture": 5, "envd.greet": 5}
    attempts = perform(sim, Pause(sandbox), Create(), gap_s=1, then=lambda _: sim.stop())
    assert [attempt.succeeded for attempt in attempts] == [True, True]


def test_a_vmm_that_died_while_no_agent_ran_is_explained(sim, sandbox):
    sim.crash()
    sim.vmm_of(sandbox).die(Exit("out of memory"))
    sim.start()
    assert (sim.states(), sim.slots(), last_reason(sim)) == ({}, {}, Reason.HOST_OOM)


@pytest.mark.parametrize("call", ["vmm.attach", "vmm.thaw", "vmm.resize_balloon"])
def test_a_vmm_that_does_not_answer_the_new_agent_is_ended(sim, sandbox, call):
    sim.calls.armed.append(Fault(Kind.FAIL, call, "recover"))
    sim.restart()
    assert (sim.states(), sim.host.units, last_reason(sim)) == ({}, {}, Reason.VMM_FAILURE)
    assert_all_accounted_for(sim)


def test_a_supervisor_that_does_not_answer_costs_no_sandbox(sim, sandbox):
    before = view(sim)
    sim.calls.armed.append(Fault(Kind.FAIL, "supervisor.find"))
    with pytest.raises(HostError):
        sim.restart()
    sim.start()
    assert view(sim) == before


def test_other_providers_are_refused_while_vms_run(sim, sandbox):
    before = view(sim)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InMemoryVmm, "name", "other")
        with pytest.raises(ConflictError, match="the providers are now"):
            sim.restart()
    sim.start()
    assert view(sim) == before


def test_a_leftover_slot_is_cleared_without_ending_the_later_vmm_of_the_same_name(sim, sandbox):
    sim.calls.failing.add("network.release")
    sim.do(Pause(sandbox))
    sim.do(Resume(sandbox))
    before = view(sim)
    assert list(sim.slots().values()) == [sandbox] * 2
    sim.crash()
    sim.calls.failing.clear()
    sim.start()
    assert (view(sim), list(sim.slots().values())) == (before, [sandbox])


def test_a_crash_after_any_call_of_a_recovery_or_a_failure_of_its_cleanup_loses_nothing(sim):
    def crash_with_leftovers():
        populate(sim)
        before, doomed = view(sim), sim.do(Create(boot=True))
        sim.settle()
        sim.crash()
        sim.vmm_of(doomed).die(Exit("signal", 11))
        sim.calls.made.clear()
        return before

    crash_with_leftovers()
    sim.start()
    counts = Counter(sim.calls.names("recover"))
    assert_nothing_is_left(sim)
    cleanup = "supervisor.end", "jail.remove", "storage.release", "network.release", "database.free_slot"
    assert counts.keys() > set(cleanup)

    crashes = [Fault(Kind.CRASH, call, "recover", skip) for call, count in counts.items() for skip in range(count)]
    for fault in [*crashes, *(Fault(Kind.FAIL, call, "recover") for call in cleanup)]:
        before = crash_with_leftovers()
        sim.calls.armed.append(fault)
        if fault.kind is Kind.CRASH:
            with pytest.raises(CrashedError):
                sim.start()
            sim.restart()
        else:
            sim.start()
            wait_for_retries(sim)
        assert view(sim) == before, fault
        assert_all_accounted_for(sim)
        assert_nothing_is_left(sim)


def test_a_vmm_that_the_last_agent_could_not_end_is_ended(sim, sandbox):
    sim.calls.armed.append(Fault(Kind.FAIL, "supervisor.end"))
    with pytest.raises(HostError):
        sim.do(Kill(sandbox))
    sim.restart()
    assert (sim.host.units, sim.slots()) == ({}, {})
