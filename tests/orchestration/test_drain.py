"""A drained host has paused every sandbox, runs no VMM, and starts none."""

import pytest

from agentenv_host.cli.setup import Setup
from agentenv_host.plugin.errors import CapacityError, HostError
from tests.orchestration.contents import contents_of, view, write
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.operations import Create, Hibernate, Pause, Request, Resume


def drain(sim):
    sim.run(sim.agent.node.drain)


def test_it_pauses_all_and_empties_the_pool_and_they_resume_once_it_is_undone(sim):
    sim.configure("pool", slots=2, vmms=1, loaded=1)
    sim.prepare(own_capture=True)  # for the pool to load
    contents = {}
    for operation in (Request, Pause, Hibernate, Request):
        sandbox_id = sim.do(Create())
        contents[sandbox_id] = write(sim, sandbox_id)
        sim.do(operation(sandbox_id))
    drain(sim)
    assert (set(sim.states().values()), sim.slots(), sim.host.units) == ({"paused"}, {}, {})
    for operation in (Create(), Resume(sandbox_id)):
        with pytest.raises(CapacityError, match="drained"):
            sim.do(operation)

    sim.agent.node.undrain()
    for each in contents:
        sim.do(Resume(each))
    assert {each: contents_of(sim, each) for each in contents} == contents


def test_it_waits_for_a_create_that_has_been_admitted_and_refuses_one_that_has_not(sim, sandbox):
    sim.configure("capacity", max_vms=2)
    sim.calls.slow_s["envd.greet"] = 5
    admitted, waiting = (sim.begin(Create().run, sim.agent) for _ in range(2))
    sim.wait(1)
    drain(sim)
    assert type(waiting.exception()) is CapacityError
    assert (sim.states(), sim.host.units) == ({sandbox: "paused", admitted.result(): "paused"}, {})


def test_a_pause_that_fails_holds_up_no_other_and_a_second_drain_finishes_the_work(sim, sandbox):
    sim.do(Create())
    before = {each: seen.contents for each, seen in view(sim).sandboxes.items()}
    sim.calls.armed.append(Fault(Kind.FAIL, "storage.write_layer"))
    with pytest.raises(HostError, match="1 of 2 sandboxes are not drained"):
        drain(sim)
    assert sorted(sim.states().values()) == ["paused", "running"]
    drain(sim)
    assert view(sim).sandboxes == {each: ("paused", contents) for each, contents in before.items()}


def test_it_outlasts_the_agent_but_not_a_reboot(sim, sandbox):
    contents = contents_of(sim, sandbox)
    drain(sim)
    sim.restart()
    with pytest.raises(CapacityError, match="drained"):
        sim.do(Resume(sandbox))
    sim.reboot()
    sim.do(Resume(sandbox))
    assert contents_of(sim, sandbox) == contents


def test_setup_captures_its_guest_on_a_drained_host_which_stays_drained(sim):
    drain(sim)
    sim.stop()
    sim.start(set_up=lambda line: None)
    sim.run(Setup(sim.agent).run, lambda line: None)
    assert sim.captures() == (1, 1)
    sim.restart()
    with pytest.raises(CapacityError, match="drained"):
        sim.do(Create())
