"""Checks that the host holds what the agent's sandboxes and spares account for, and nothing else."""

from agentenv_host.vm import teardown
from agentenv_host.vm.slots import unit_of
from tests.orchestration.contents import snapshot_names
from tests.orchestration.operations import DeleteSnapshot, Kill
from tests.orchestration.simulation import PARALLEL_STARTS


def wait_for_retries(sim):
    """Until a period of the teardown's retries has passed without a new fault."""
    fired = None
    while fired != len(sim.calls.fired):
        fired = len(sim.calls.fired)
        sim.settle()
        sim.wait(teardown.RETRY_S + 1)
        sim.settle()


def assert_all_accounted_for(sim):
    """No operation may be under way, and no retry due."""
    sim.settle()
    host, node, records, slots = sim.host, sim.agent.node, sim.records(), sim.slots()
    running = {record.slot: record for record in records.values() if record.slot is not None}
    spare_slots, (spares, spare_vmms, loaded) = slots.keys() - running.keys(), node.pool.counts

    assert {sandbox.record.id: sandbox.record for sandbox in node.registry} == records
    assert sim.states() == {record.id: record.state for record in records.values()}
    assert {number: slots.get(number) for number in running} == {n: record.id for n, record in running.items()}
    assert len(spare_slots) == spares, "slots"
    assert host.networks.keys() == slots.keys(), "networks"
    assert host.devices.keys() == slots.keys(), "disks"
    assert len(host.units) == len(running) + spare_vmms, "units"
    assert {name: unit.slot for name, unit in host.units.items()} == {unit_of(slots.get(n)): n for n in host.jails}
    loaded_guests = [unit.guest for unit in host.units.values() if unit.slot in spare_slots and unit.guest]
    assert [guest.is_frozen for guest in loaded_guests] == [True] * loaded
    assert node.admission.capacity().vm_count == len(running), "claims"
    assert (node.admission._free_starts, node.admission.waiting_count) == (PARALLEL_STARTS, 0), "turns to start"
    assert len(host.handles) == 2 * len(running), "connections"
    for number, record in running.items():
        guest = host.vmm_in(number).guest
        assert (guest.identity.vm_id, guest.identity.access_token) == (record.id, record.access_token)
        assert (guest.is_frozen, host.networks[number]) == (False, record.egress)
        assert (guest.has_all_its_disks, guest.root_mib) == (True, record.disk_mib)


def assert_nothing_is_left(sim):
    """Kills every sandbox, deletes every snapshot and collects garbage. A lease that was not released keeps layers."""
    for operation in (*map(Kill, sim.records()), *map(DeleteSnapshot, snapshot_names(sim))):
        sim.do(operation)
    sim.run(sim.agent.node.collect_garbage, emptying_cache=True)
    assert_all_accounted_for(sim)
    assert (sim.records(), sim.slots()) == ({}, {})
    kept = """
        SELECT layer_id FROM templates JOIN snapshot_layers USING (snapshot_id) UNION SELECT tools_layer_id FROM guest
    """
    assert sim.host.layers.keys() == {layer_id for (layer_id,) in sim.database.execute(kept)}, "layers"
