"""While the supervisor cannot end a VMM, the agent says so, counts it, and keeps trying."""

import pytest

from agentenv_host.plugin.errors import CapacityError, HostError, NotFoundError
from agentenv_host.vm.teardown import RETRY_S
from tests.orchestration.census import assert_all_accounted_for
from tests.orchestration.contents import contents_of
from tests.orchestration.operations import Create, Hibernate, Kill, Pause, Request, Resume

END = "supervisor.end"
kill_or_pause = pytest.mark.parametrize("operation", [Kill, Pause])


def assert_fails(sim, operation):
    with pytest.raises(HostError, match="may still run"):
        sim.do(operation)


def leave_its_vmm(sim, operation):
    sim.calls.failing.add(END)
    assert_fails(sim, operation)
    assert sim.vmm_of(operation.sandbox_id)


@kill_or_pause
def test_the_request_fails_and_so_does_each_repetition(sim, sandbox, operation):
    leave_its_vmm(sim, operation(sandbox))
    assert_fails(sim, operation(sandbox))
    assert_fails(sim, Kill(sandbox))
    sim.calls.failing.clear()
    sim.wait(RETRY_S + 1)


def test_a_repeated_kill_finds_no_sandbox_once_it_has_ended_the_vmm(sim, sandbox):
    leave_its_vmm(sim, Kill(sandbox))
    sim.calls.failing.clear()
    with pytest.raises(NotFoundError):
        sim.do(Kill(sandbox))
    assert not sim.vmm_of(sandbox)


def test_a_kill_or_a_drain_that_comes_while_a_kill_is_ending_the_vmm_waits_for_that(sim, sandbox):
    sim.calls.slow_s[END] = 10
    first = sim.begin(Kill(sandbox).run, sim.agent)
    sim.wait(1)
    second, drain = sim.begin(Kill(sandbox).run, sim.agent), sim.begin(sim.agent.node.drain)
    sim.wait(1)
    assert (bool(sim.vmm_of(sandbox)), second.done(), drain.done()) == (True, False, False)
    sim.finish(first)
    sim.finish(drain)
    assert isinstance(second.exception(), NotFoundError)


@pytest.mark.parametrize(("stop", "start"), [(Pause, Resume), (Hibernate, Request)])
def test_no_new_vmm_starts_until_the_old_unit_has_gone(sim, sandbox, stop, start):
    contents, old = contents_of(sim, sandbox), sim.vmm_of(sandbox)
    leave_its_vmm(sim, stop(sandbox))
    assert_fails(sim, start(sandbox))
    sim.calls.failing.clear()
    sim.do(start(sandbox))
    assert (old.has_ended, contents_of(sim, sandbox)) == (True, contents)
    sim.wait(RETRY_S + 1)
    assert sim.states() == {sandbox: "running"}
    assert_all_accounted_for(sim)


@kill_or_pause
def test_the_agent_keeps_trying_and_keeps_the_slot_meanwhile(sim, sandbox, operation):
    leave_its_vmm(sim, operation(sandbox))
    sim.wait(3 * RETRY_S)
    assert list(sim.slots().values()) == [sandbox]
    sim.calls.failing.clear()
    sim.wait(RETRY_S + 1)
    assert (sim.host.units, sim.slots()) == ({}, {})


@kill_or_pause
def test_it_counts_against_the_hosts_capacity(sim, sandbox, operation):
    sim.configure("capacity", max_vms=1, max_wait_s=2 * RETRY_S)
    leave_its_vmm(sim, operation(sandbox))
    assert sim.agent.node.admission.capacity().promised == sim.config.sandboxes.memory_mib << 20
    with pytest.raises(CapacityError, match="max_vms"):
        sim.do(Create())
    sim.calls.failing.clear()
    new = sim.do(Create())
    assert sim.host.live_vmms() == [sim.vmm_of(new)]


@pytest.mark.parametrize("first", [Kill, Pause, None])
def test_a_drain_fails(sim, sandbox, first):
    sim.calls.failing.add(END)
    if first:
        leave_its_vmm(sim, first(sandbox))
    with pytest.raises(HostError, match="may still run"):
        sim.run(sim.agent.node.drain)
    sim.calls.failing.clear()
    sim.run(sim.agent.node.drain)
    assert (sim.host.units, sim.slots()) == ({}, {})


def test_the_vmm_of_a_failed_create_is_not_forgotten_either(sim, sandbox):
    sim.calls.failing |= {END, "vmm.restore"}
    with pytest.raises(HostError, match=r"vmm\.restore"):
        sim.do(Create())
    assert len(sim.host.live_vmms()) == sim.agent.node.admission.capacity().vm_count == 2
    sim.calls.failing.clear()
    sim.wait(RETRY_S + 1)
    assert sim.host.live_vmms() == [sim.vmm_of(sandbox)]
