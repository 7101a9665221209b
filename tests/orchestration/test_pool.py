"""Spares: their stages, which create gets which, and what a create that is refused does to them."""

import pytest

from agentenv_host.plugin.errors import CapacityError, DeniedError, HostError, NotFoundError
from agentenv_host.plugin.supervisor import Exit
from agentenv_host.vm.pool import LOADED_FOR_S, SURPLUS_FOR_S
from tests.orchestration.census import assert_all_accounted_for
from tests.orchestration.contents import contents_of, view, write
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.in_memory.supervisor import InMemorySupervisor
from tests.orchestration.operations import Create, DeleteSnapshot, Fork, Kill, Pause, Resume, RollBack, Snapshot, drive

STEPS = "network.attach", "supervisor.run", "vmm.restore"


@pytest.fixture
def saved(sim, sandbox):
    """What the snapshot `saved` holds. The pool is empty until the next start."""
    sim.do(Snapshot(sandbox))
    sim.run(sim.agent.node.pool.empty)
    sim.configure("pool", slots=2, vmms=1, loaded=1)
    return contents_of(sim, sandbox)


def spares(sim):
    sim.settle()
    return sim.agent.node.pool.counts


def create(sim, template="saved", **options):
    """Its id, and which of STEPS it had to take."""
    sim.settle()
    sim.calls.made.clear()
    sandbox_id = sim.do(Create(template, **options))
    return sandbox_id, tuple(step for step in STEPS if step in sim.calls.names("create"))


def waiting_id(sim):
    sim.settle()
    (vm_id,) = {each for each in sim.slots().values() if sim.vmm_of(each)} - sim.records().keys()
    return vm_id


def loaded_id(sim):
    for _ in range(2):
        create(sim)
    assert spares(sim) == (2, 1, 1)
    return waiting_id(sim)


def test_each_stage_of_a_spare_saves_a_create_a_step(sim, saved):
    assert spares(sim) == (0, 0, 0)
    sim.configure("pool", vmms=0)
    assert (create(sim)[1], spares(sim)) == (STEPS, (2, 0, 0))
    sim.configure("pool", vmms=1, loaded=0)
    assert (create(sim)[1], spares(sim)) == (STEPS[1:], (2, 1, 0))
    sim.configure("pool", loaded=1)
    promised = waiting_id(sim)
    assert (create(sim), spares(sim)) == ((promised, STEPS[2:]), (2, 1, 1))
    promised = waiting_id(sim)
    assert (create(sim), spares(sim)) == ((promised, ()), (2, 1, 1))
    assert {contents_of(sim, each) for each in sim.records()} == {saved}


def test_a_snapshot_is_loaded_ahead_only_after_two_creates_in_a_row_have_used_it(sim, saved):
    sim.prepare(own_capture=True)
    for template in ("saved", "base", "saved", "base"):
        create(sim, template)
        assert spares(sim) == (2, 1, 0)
    create(sim, "base")
    assert spares(sim) == (2, 1, 1)


def test_a_waiting_vmm_serves_any_image_on_the_shared_guest_and_none_is_loaded_for_that(sim, saved):
    sim.add_image("other")
    create(sim, "base")
    for template in ("base", "base", "other"):
        promised = waiting_id(sim)
        assert (create(sim, template), spares(sim)) == ((promised, STEPS[2:]), (2, 1, 0))
        assert contents_of(sim, promised) == view(sim).templates[template].started()


def test_a_create_with_drives_leaves_the_loaded_vmm_of_its_snapshot_alone(sim, saved):
    promised = loaded_id(sim)
    assert create(sim, drives=(drive("/data"),))[0] != promised
    assert (create(sim), contents_of(sim, promised)) == ((promised, ()), saved)


def test_a_create_of_another_template_leaves_a_loaded_vmm_alone(sim, saved):
    promised = loaded_id(sim)
    assert create(sim, "base")[0] != promised
    assert create(sim) == (promised, ())


@pytest.mark.parametrize(("operation", "name"), [(Resume, "resume"), (RollBack, "roll_back")])
def test_a_sandbox_that_has_an_id_takes_a_waiting_vmm_under_that(sim, sandbox, saved, operation, name):
    sim.do(Pause(sandbox) if operation is Resume else Snapshot(sandbox))
    create(sim)
    waiting = sim.vmm_of(waiting_id(sim))
    sim.calls.made.clear()
    sim.do(operation(sandbox))
    assert [step for step in STEPS if step in sim.calls.names(name)] == list(STEPS[2:])
    assert (sim.vmm_of(sandbox), contents_of(sim, sandbox)) == (waiting, saved)
    assert_all_accounted_for(sim)


def test_with_a_supervisor_that_has_no_aliases_it_takes_only_a_slot(sim, sandbox, saved, monkeypatch):
    monkeypatch.setattr(InMemorySupervisor, "has_aliases", False)
    sim.do(Pause(sandbox))
    sim.restart()
    create(sim)
    promised = waiting_id(sim)
    sim.calls.made.clear()
    sim.do(Resume(sandbox))
    assert [step for step in STEPS if step in sim.calls.names("resume")] == list(STEPS[1:])
    assert (waiting_id(sim), contents_of(sim, sandbox)) == (promised, saved)


def test_a_sandbox_has_its_own_policy_whatever_its_spare_was_made_with(sim, saved):
    for online in (True, False, False, True):
        sandbox_id, _ = create(sim, online=online)
        assert sim.host.networks[sim.vmm_of(sandbox_id).slot].internet_access is online


def test_a_loaded_vmm_is_replaced_once_its_name_means_another_snapshot(sim, sandbox, saved):
    promised, newer = loaded_id(sim), write(sim, sandbox)
    sim.do(Snapshot(sandbox))
    assert create(sim) == (promised, STEPS[1:])
    assert contents_of(sim, promised) == newer != saved


def test_a_loaded_vmm_is_given_up_before_its_guest_could_mind_the_wait(sim, saved):
    stale = loaded_id(sim)
    sim.wait(LOADED_FOR_S - 1)
    assert spares(sim) == (2, 1, 1)
    sim.wait(2)
    assert (spares(sim), sim.vmm_of(stale)) == ((2, 1, 0), None)


def test_a_load_that_goes_stale_while_its_create_waits_for_room_is_not_run(sim, sandbox, saved):
    promised = loaded_id(sim)
    stale = sim.vmm_of(promised)
    sim.configure("capacity", max_vms=3, max_wait_s=60)
    creating = sim.begin(Create("saved").run, sim.agent)
    sim.wait(LOADED_FOR_S + 1)
    sim.do(Kill(sandbox))
    assert sim.finish(creating) == promised
    assert (stale.has_ended, stale.guest.is_frozen, contents_of(sim, promised)) == (True, True, saved)


def test_nor_is_it_put_back_if_that_create_is_refused(sim, saved):
    stale = loaded_id(sim)
    sim.configure("capacity", max_vms=3, max_wait_s=LOADED_FOR_S + 1)
    with pytest.raises(CapacityError):
        create(sim)
    assert (spares(sim), sim.vmm_of(stale)) == ((2, 1, 0), None)


@pytest.mark.parametrize("creates", [1, 2], ids=["waiting", "loaded"])
def test_a_vmm_that_has_died_in_the_pool_is_replaced(sim, saved, creates):
    for _ in range(creates):
        create(sim)
    sim.vmm_of(promised := waiting_id(sim)).die(Exit("signal", 9))
    assert create(sim) == (promised, STEPS[1:])
    assert contents_of(sim, promised) == saved


def test_a_snapshot_that_is_deleted_before_it_is_loaded_costs_no_spare(sim, sandbox, saved):
    sim.do(Kill(sandbox))
    sim.do(Kill(create(sim)[0]))
    sim.settle()
    sim.calls.slow_s["vmm.start_ahead"] = 5
    sim.do(Kill(create(sim)[0]))
    sim.do(DeleteSnapshot())
    assert spares(sim) == (2, 1, 0)
    assert "vmm.load_ahead" not in sim.calls.names("prepare")


def test_a_burst_outgrows_the_pool_and_no_two_get_one_spare(sim, saved):
    promised = loaded_id(sim)
    ids = [sim.finish(task) for task in [sim.begin(Create("saved").run, sim.agent) for _ in range(6)]]
    assert (len(set(ids)), ids[0], spares(sim)) == (6, promised, (2, 1, 1))
    assert_all_accounted_for(sim)


def test_a_pool_that_cannot_be_filled_is_tried_again_at_the_next_start(sim, saved):
    sim.calls.failing.add("storage.prepare_disk")
    create(sim)
    assert spares(sim) == (0, 0, 0)
    sim.calls.failing.clear()
    create(sim)
    assert spares(sim) == (2, 1, 1)


def slots_made(sim, cycles):
    sim.calls.made.clear()
    for _ in range(cycles):
        sim.do(Kill(sim.do(Create("saved"))))
        sim.wait(SURPLUS_FOR_S / 4)
    return sim.calls.count("network.attach"), sim.calls.count("network.release")


def test_in_a_steady_state_no_slot_is_made_or_removed(sim, saved):
    sim.configure("pool", loaded=0)  # one that expires takes its slot with it
    assert slots_made(sim, 2)[0] > 0
    assert slots_made(sim, 20) == (0, 0)
    assert_all_accounted_for(sim)


def test_a_slot_whose_network_cannot_be_wiped_is_removed(sim, saved):
    sandbox_id, _ = create(sim)
    sim.host.spoiled_networks.add(slot := sim.vmm_of(sandbox_id).slot)
    sim.settle()
    sim.do(Kill(sandbox_id))
    assert (spares(sim)[0], slot in sim.slots()) == (2, False)


def test_a_used_slot_does_not_keep_the_policy_that_its_sandbox_was_given_later(sim, saved):
    sim.configure("pool", slots=1, vmms=0)
    first, _ = create(sim)
    slot, usual = sim.vmm_of(first).slot, sim.records()[first].egress
    sim.run(sim.agent.orchestrator.set_egress, first, usual.model_copy(update={"allow": ("10.0.0.1",)}))
    sim.do(Kill(first))
    assert slot in [sim.vmm_of(create(sim)[0]).slot for _ in range(2)]
    assert sim.host.networks[slot] == usual


def test_the_slot_that_a_sandbox_has_paused_in_can_go_without_ending_its_next_vm(sim, saved):
    sandbox_id, _ = create(sim)
    sim.settle()
    sim.do(Pause(sandbox_id))
    sim.settle()
    sim.do(Resume(sandbox_id))
    sim.run(sim.agent.node.pool.empty)
    assert contents_of(sim, sandbox_id) == saved
    assert_all_accounted_for(sim)


def test_the_pool_keeps_the_slots_of_a_crowd_until_demand_has_fallen(sim, saved):
    sim.configure("pool", loaded=0)
    crowd = [create(sim)[0] for _ in range(6)]
    assert spares(sim)[0] == 2
    for sandbox_id in crowd:
        sim.do(Kill(sandbox_id))
    assert spares(sim)[0] == 8
    sim.wait(SURPLUS_FOR_S - 1)
    assert spares(sim)[0] == 8
    sim.wait(SURPLUS_FOR_S + 2)
    assert spares(sim)[0] == 2
    assert_all_accounted_for(sim)


def vetoed(sim):
    return Create("saved", vetoed=True), DeniedError


def of_an_unknown_template(sim):
    return Create("absent"), NotFoundError


def on_a_full_host(sim):
    sim.configure("capacity", max_vms=1, max_wait_s=0)
    return Create("saved"), CapacityError


def on_a_drained_host(sim):
    """A drain refuses creates from its beginning, and empties the pool only at its end."""
    sim.agent.node.admission.set_drained(True)
    return Create("saved"), CapacityError


@pytest.mark.parametrize("creates", [1, 2], ids=["waiting", "loaded"])
@pytest.mark.parametrize("refused", [vetoed, of_an_unknown_template, on_a_full_host, on_a_drained_host])
def test_a_create_that_is_refused_leaves_the_spares_as_they_were(sim, saved, refused, creates):
    for _ in range(creates):
        create(sim)
    promised, before = waiting_id(sim), (spares(sim), sim.slots(), dict(sim.host.units))
    operation, error = refused(sim)
    sim.calls.made.clear()
    with pytest.raises(error):
        sim.do(operation)
    assert ((spares(sim), sim.slots(), sim.host.units), sim.calls.made) == (before, [])

    sim.configure("capacity", max_vms=10)
    sim.agent.node.admission.set_drained(False)
    assert create(sim) == (promised, STEPS[2:] if creates == 1 else ())


def test_the_id_of_a_fork_that_was_published_and_then_refused_is_not_given_out_again(sim, sandbox, saved):
    create(sim)
    promised = waiting_id(sim)
    sim.configure("capacity", max_vms=2, max_wait_s=0)
    assert [type(child) for child in sim.do(Fork(sandbox, 1))] == [CapacityError]
    assert sim.transitions()[-1].sandbox.sandbox_id == promised
    sim.configure("capacity", max_vms=10)
    assert create(sim)[0] != promised
    assert promised not in sim.slots().values()


def test_nor_is_the_id_of_a_create_that_has_failed(sim, saved):
    promised = loaded_id(sim)
    sim.calls.armed.append(Fault(Kind.FAIL, "database.save_records"))
    with pytest.raises(HostError):
        create(sim)
    assert sim.transitions()[-1].sandbox.sandbox_id == promised
    assert create(sim)[0] != promised
    assert promised not in sim.slots().values()
