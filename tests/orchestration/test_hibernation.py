"""Which sandboxes give up their VM, and that their next request finds them as they were."""

import asyncio

import pytest

from agentenv_host.sandboxes.hibernation import RETRY_S
from tests.orchestration.contents import contents_of, write
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.in_memory.state import MEMORY_BYTES, VMM_PRIVATE_BYTES
from tests.orchestration.operations import Create, Hibernate, Request, Snapshot
from tests.orchestration.transitions import states_of


def hold_a_request_open(sim, sandbox_id, seconds):
    async def stream():
        async with sim.agent.router.route(sandbox_id) as route:
            await asyncio.wait([route.ended], timeout=seconds)
            return route.ended.done() and route.ended.result()

    return sim.begin(stream)


def leave_free(sim, percent, *, short_by_vms=0):
    held = VMM_PRIVATE_BYTES * (len(sim.host.live_vmms()) - short_by_vms)
    sim.host.other_bytes = MEMORY_BYTES * (100 - percent) // 100 - held - 1024


def test_an_idle_sandbox_gives_up_its_vm_until_its_next_request(sim, sandbox):
    sim.configure("sandboxes", hibernate_after_s=10)
    contents = contents_of(sim, sandbox)
    sim.wait(9)
    assert sim.states() == {sandbox: "running"}
    sim.wait(3)
    assert (sim.states(), sim.slots()) == ({sandbox: "hibernated"}, {})
    sim.do(Request(sandbox))
    sim.wait(9)
    assert (sim.states(), contents_of(sim, sandbox)) == ({sandbox: "running"}, contents)


def test_its_own_setting_beats_the_hosts(sim):
    sim.configure("sandboxes", hibernate_after_s=10)
    ids = [sim.do(Create(policy={"hibernate_after_s": seconds})) for seconds in (3, None, 0)]
    for wait_s, count in ((5, 1), (10, 2)):
        sim.wait(wait_s)
        assert [sim.states()[each] for each in ids] == ["hibernated"] * count + ["running"] * (3 - count)


@pytest.mark.parametrize("reason", ["a request is open", "a command runs", "the guest does not answer"])
def test_one_that_is_in_use_is_not_idle(sim, sandbox, reason):
    sim.configure("sandboxes", hibernate_after_s=3)
    guest = sim.vmm_of(sandbox).guest
    guest.is_busy = reason == "a command runs"
    if reason == "a request is open":
        hold_a_request_open(sim, sandbox, 20)
    if reason == "the guest does not answer":
        sim.calls.failing.add("envd.activity")
    sim.wait(20)
    assert sim.states() == {sandbox: "running"}
    guest.is_busy = False
    sim.calls.failing.clear()
    sim.wait(5)
    assert sim.states() == {sandbox: "hibernated"}


def test_a_request_that_comes_while_the_guest_is_asked_keeps_it_awake(sim, sandbox):
    sim.configure("sandboxes", hibernate_after_s=10)
    sim.calls.slow_s["envd.activity"] = 1.8
    sim.wait(11.4)
    sim.do(Request(sandbox))
    sim.wait(5)
    assert states_of(sim, sandbox) == ["starting", "running"]


def test_requests_that_come_during_a_hibernation_wait_and_wake_it_once(sim, sandbox):
    contents = contents_of(sim, sandbox)
    sim.calls.slow_s["vmm.capture"] = 2
    sim.begin(Hibernate(sandbox).run, sim.agent)
    sim.wait(1)
    routes = [sim.finish(task) for task in [sim.begin(Request(sandbox).run, sim.agent) for _ in range(3)]]
    assert [route.ended.done() for route in routes] == [False] * 3
    assert states_of(sim, sandbox)[2:] == ["hibernating", "hibernated", "waking", "running"]
    assert contents_of(sim, sandbox) == contents


def test_a_hibernation_that_fails_is_not_tried_again_at_once(sim, sandbox):
    sim.configure("sandboxes", hibernate_after_s=1)
    sim.calls.armed.append(Fault(Kind.FAIL, "storage.write_layer"))
    sim.wait(RETRY_S)
    assert states_of(sim, sandbox)[2:] == ["hibernating", "running"]
    contents = write(sim, sandbox)
    sim.wait(5)
    assert sim.states() == {sandbox: "hibernated"}
    sim.do(Request(sandbox))
    assert contents_of(sim, sandbox) == contents


def test_a_host_short_of_memory_hibernates_no_more_than_it_must_and_the_longest_idle_first(sim):
    busy, idle_longest, idle, used_last = (sim.do(Create()) for _ in range(4))
    sim.vmm_of(busy).guest.is_busy = True
    leave_free(sim, 5, short_by_vms=2)
    sim.wait(5)
    hibernated = [each.sandbox.sandbox_id for each in sim.transitions() if each.before == "hibernating"]
    assert hibernated == [idle_longest, idle]
    assert sim.states()[busy] == sim.states()[used_last] == "running"


def test_an_open_request_protects_a_sandbox_until_the_host_is_nearly_out_of_memory(sim, sandbox):
    stream = hold_a_request_open(sim, sandbox, 60)
    leave_free(sim, 4)
    sim.wait(5)
    assert sim.states() == {sandbox: "running"}
    leave_free(sim, 2)
    assert "the host is short of memory" in sim.finish(stream)
    sim.wait(1)
    assert sim.states() == {sandbox: "hibernated"}


@pytest.mark.parametrize("end", ["capture", "stop", "crash"])
def test_a_balloon_is_inflated_before_it_comes_to_that_and_is_emptied_again(sim, sandbox, end):
    guest = sim.vmm_of(sandbox).guest
    leave_free(sim, 15)
    sim.wait(2)
    assert (sim.states(), guest.balloon_bytes > 0) == ({sandbox: "running"}, True)
    leave_free(sim, 50)
    {"capture": lambda: sim.do(Snapshot(sandbox)), "stop": sim.stop, "crash": sim.restart}[end]()
    assert guest.balloon_bytes == 0
    sim.restart()
