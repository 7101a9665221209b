"""Any image starts on one booted guest, and a template gets a capture of its own only when that pays."""

import pytest

from agentenv_host.plugin.errors import ConflictError, GuestError, HostError, InvalidError, SourceError
from agentenv_host.plugin.manifest import Startup
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.supervisor import Exit
from agentenv_host.state.metrics import current_operation
from tests.orchestration.atomicity import perform
from tests.orchestration.census import assert_all_accounted_for
from tests.orchestration.contents import contents_of, view, write
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.in_memory.guest import NOT_A_FILESYSTEM
from tests.orchestration.operations import Create, Kill, Pause, Resume, RollBack, Snapshot, drive

IMAGES = "a", "b", "c", "d"


@pytest.fixture
def images(sim):
    """What a sandbox of each begins with."""
    for name in IMAGES:
        sim.add_image(name)
    templates = view(sim).templates
    assert len(set(templates.values())) == len(templates)
    return [templates[name].started() for name in IMAGES]


def test_an_image_that_has_never_run_boots_nothing_stores_nothing_and_has_its_own_disk(sim, images):
    sim.prepare()
    layer_ids = set(sim.host.layers)
    ids = [sim.do(Create(name)) for name in IMAGES]
    assert [contents_of(sim, each) for each in ids] == images
    assert (sim.calls.count("vmm.boot"), sim.captures(), sim.host.layers.keys()) == (1, (1, 0), layer_ids)


def test_many_first_creates_wait_for_one_boot_of_each_size(sim, images):
    attempts = perform(sim, *(Create(name, memory_mib=size) for name in IMAGES for size in (256, 512)))
    records = [sim.records()[attempt.result] for attempt in attempts]
    assert [record.size.memory_mib for record in records] == [256, 512] * len(IMAGES)
    assert (sim.calls.count("vmm.boot"), sim.captures()) == (2, (2, 0))


def test_they_share_its_failure_and_the_next_create_tries_again(sim, images):
    sim.calls.armed.append(Fault(Kind.FAIL, "vmm.boot"))
    attempts = perform(sim, *map(Create, IMAGES))
    assert [type(attempt.error) for attempt in attempts] == [HostError] * len(IMAGES)
    assert (sim.calls.count("vmm.boot"), sim.captures(), sim.transitions()) == (1, (0, 0), [])
    assert contents_of(sim, sim.do(Create("a"))) == images[0]


def test_a_snapshot_without_memory_starts_on_it_too(sim, sandbox):
    contents = contents_of(sim, sandbox)
    sim.do(Snapshot(sandbox, memory=False))
    assert contents_of(sim, sim.do(Create("saved"))) == contents.started(boot=True)
    assert sim.calls.count("vmm.boot") == 1


def test_a_sandbox_can_be_paused_after_its_shared_guest_and_its_image_have_been_deleted(sim, images):
    contents = write(sim, sandbox_id := sim.do(Create("a")))
    sim.run(sim.agent.names.delete, "a")
    sim.database.execute("DELETE FROM cached_snapshots")
    sim.database.commit()
    for operation in (Pause, Resume):
        sim.run(sim.agent.node.collect_garbage, emptying_cache=True)
        sim.do(operation(sandbox_id))
    assert contents_of(sim, sandbox_id) == contents


def test_garbage_collection_keeps_it_unless_the_cache_is_emptied(sim):
    sim.prepare()
    for emptying_cache, left in ((False, 1), (True, 0)):
        sim.run(sim.agent.node.collect_garbage, emptying_cache=emptying_cache)
        assert sim.captures() == (left, 0)


def test_a_rollback_to_an_image_gives_that_a_capture_from_which_the_sandbox_can_resume(sim, sandbox, images):
    for operation in (Pause(sandbox), RollBack(sandbox, "a"), Resume(sandbox)):
        sim.do(operation)
    assert (contents_of(sim, sandbox), sim.calls.count("vmm.boot"), sim.captures()) == (images[0], 1, (1, 1))


def test_a_start_command_runs_once_and_every_sandbox_has_what_it_did(sim):
    sim.add_image("served", startup=Startup(start="77"))
    creates = [sim.begin(Create("served").run, sim.agent) for _ in range(3)]
    (contents,) = {contents_of(sim, sim.finish(task)) for task in creates}
    assert (contents.memory[-1], contents.disk[-1]) == (77, 77)
    assert (sim.calls.count("envd.run"), sim.captures()) == (2, (1, 1))  # the other is the ready command


@pytest.mark.parametrize(
    "create", [Create("spoilt"), Create(drives=(drive("/data", "spoilt"),))], ids=["root", "drive"]
)
def test_a_disk_that_cannot_be_mounted_is_the_requests_fault_unless_the_host_failed_to_read_it(sim, create):
    sim.add_image("spoilt", NOT_A_FILESYSTEM)
    sim.prepare()
    with pytest.raises(InvalidError, match="cannot mount"):
        sim.do(create)
    assert_all_accounted_for(sim)
    sim.host.disk_faults[0] = DiskFault("a layer could not be fetched", fatal=False)
    with pytest.raises(SourceError, match="a layer could not be fetched"):
        sim.do(create)
    assert (sim.captures(), sim.states()) == ((1, 0), {})


def test_an_image_in_another_layer_format_is_refused(sim):
    sim.add_image("foreign", layer_format="foreign")
    sim.prepare()
    with pytest.raises(ConflictError, match="layers are foreign"):
        sim.do(Create("foreign"))


@pytest.mark.parametrize("call", ["envd.greet", "envd.warm_up", "envd.sync"])
def test_an_image_that_stops_its_guest_before_its_capture_fails_the_create_at_once(sim, call):
    sim.add_image("served", startup=Startup(start="true"))
    sim.prepare()
    count = sim.calls.count(call)
    sim.calls.slow_s[call] = 0.1
    creating = sim.begin(Create("served").run, sim.agent)
    sim.wait_until(lambda: sim.calls.count(call) > count)
    (vmm,) = sim.host.live_vmms()
    vmm.die(Exit("status", 0))
    sim.wait(1)
    assert creating.done()
    with pytest.raises(GuestError, match="the VM stopped"):
        creating.result()


# Captures in the background.


def own_capture_is_under_way(sim):
    """It takes a minute. Returns the sandbox whose create has earned it."""
    sim.prepare()
    sim.configure("templates", own_capture_after=1)
    sim.calls.slow_s["envd.warm_up"] = 60
    sandbox_id = sim.do(Create())
    sim.wait(1)
    assert len(sim.host.live_vmms()) == 2
    return sandbox_id


def test_only_the_image_and_size_that_have_been_started_often_get_their_own_capture(sim, images):
    sim.configure("templates", own_capture_after=3)
    for create in (Create("a"), Create("b"), Create("a", memory_mib=256), Create("a", boot=True), Create("a")):
        sim.do(create)
    sim.wait(1)
    assert sim.captures() == (2, 0)
    sim.do(Create("a"))
    sim.wait(1)
    assert sim.captures() == (2, 1)

    sim.calls.made.clear()
    assert contents_of(sim, sim.do(Create("a"))) == images[0]
    assert sim.calls.count("vmm.announce_root_size") == 0
    assert contents_of(sim, sim.do(Create("b"))) == images[1]
    assert sim.calls.count("vmm.announce_root_size") == 1


def test_no_create_waits_for_that_capture_and_it_is_made_once(sim):
    first = own_capture_is_under_way(sim)
    began_at = sim.clock.now
    assert contents_of(sim, sim.do(Create())) == contents_of(sim, first)
    assert (sim.clock.now - began_at < 1, sim.captures()) == (True, (1, 0))
    sim.wait(61)
    assert (sim.captures(), sim.calls.count("vmm.capture"), len(sim.host.live_vmms())) == ((1, 1), 2, 2)


def test_a_capture_that_has_failed_must_be_earned_again(sim):
    sim.prepare()
    sim.configure("templates", own_capture_after=2)
    sim.calls.armed.append(Fault(Kind.FAIL, "vmm.capture"))
    for own_captures in (0, 0, 0, 1):
        sim.do(Create())
        sim.wait(1)
        assert sim.captures() == (1, own_captures)
        assert_all_accounted_for(sim)


def test_a_stop_cancels_it_during_any_of_its_calls(sim):
    sim.add_image("counted")
    sim.prepare()
    sim.calls.made.clear()
    sim.prepare("counted", own_capture=True)
    calls = sim.calls.names("warm_up")
    assert {"supervisor.run", "vmm.capture", "supervisor.end"} < set(calls)

    sim.configure("templates", own_capture_after=1)
    sim.calls.latency_s = lambda: 0.05 if current_operation.get() == "warm_up" else 0.001
    for count, call in enumerate(calls, 1):
        sim.calls.made.clear()
        sandbox_id = sim.do(Create())
        sim.wait_until(lambda count=count: len(sim.calls.names("warm_up")) == count)
        sim.stop()
        assert sim.captures() == (1, 1), call
        # If that is the call that was cancelled, the next agent ends the VMM.
        assert sim.host.live_vmms() == [sim.vmm_of(sandbox_id)] or call == "supervisor.end", call
        sim.start()
        assert_all_accounted_for(sim)
        sim.do(Kill(sandbox_id))


def test_a_stop_ends_even_if_the_cancelled_capture_fails_to_clean_up(sim):
    sandbox_id = own_capture_is_under_way(sim)
    sim.calls.armed.append(Fault(Kind.FAIL, "supervisor.end"))
    sim.stop()
    sim.start()
    assert sim.host.live_vmms() == [sim.vmm_of(sandbox_id)]
