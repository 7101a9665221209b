"""Creates that ask for drives or a larger root disk."""

import pytest

from agentenv_host.api import bodies
from agentenv_host.plugin.errors import ConflictError, InvalidError
from agentenv_host.plugin.manifest import Startup
from agentenv_host.plugin.templates import BASE
from tests.orchestration.atomicity import perform
from tests.orchestration.contents import contents_of, view, write
from tests.orchestration.operations import Create, Fork, Pause, Resume, RollBack, Snapshot, drive

DRIVES = drive("/copy", "data"), drive("/data", "data", read_only=True), drive("/empty", None)
"""In another order than their devices, of which the read-only ones come first."""
FIVE = tuple(drive(f"/{number}") for number in range(5))


def shared_guest(sim):
    sim.prepare()
    return BASE


def own_capture(sim):
    sim.prepare(own_capture=True)
    return BASE


def start_command(sim):
    sim.add_image("served", startup=Startup(start="77"))
    return "served"


def snapshot(sim, **options):
    """Of a sandbox that has a drive already."""
    write(sim, sandbox_id := sim.do(Create(drives=(drive("/first"),))))
    sim.do(Snapshot(sandbox_id, "parent", **options))
    return "parent"


def snapshot_without_memory(sim):
    return snapshot(sim, memory=False)


def succeed(sim, operation):
    """`perform` compares what every sandbox then holds with the model."""
    (attempt,) = perform(sim, operation)
    assert attempt.succeeded
    return attempt.result


@pytest.mark.parametrize("start", [shared_guest, own_capture, start_command, snapshot, snapshot_without_memory])
def test_they_need_no_boot_and_last_through_pause_fork_rollback_and_restart(sim, start):
    sim.add_image("data")
    template = start(sim)
    plain = sim.do(Create(template))
    sandbox_id = sim.do(create := Create(template, disk_mib=3, drives=DRIVES))
    assert contents_of(sim, sandbox_id) == create.begins_with(view(sim).templates | {template: contents_of(sim, plain)})
    assert sim.records()[sandbox_id].memory_snapshot_id == sim.records()[plain].memory_snapshot_id

    saved = write(sim, sandbox_id)
    sim.restart()
    succeed(sim, Snapshot(sandbox_id))
    write(sim, sandbox_id)
    (child,) = succeed(sim, Fork(sandbox_id, 1))
    last = write(sim, child)
    for operation in (Pause(child), Resume(child), RollBack(sandbox_id)):
        succeed(sim, operation)
    assert (contents_of(sim, sandbox_id), contents_of(sim, child)) == (saved, last)
    assert sim.calls.count("vmm.boot") == 1

    for operation in (Pause(child, memory=False), Resume(child)):
        succeed(sim, operation)
    assert contents_of(sim, child) == last.started(boot=True)


@pytest.mark.parametrize("start", [shared_guest, own_capture, snapshot_without_memory])
def test_drives_that_do_not_fit_are_booted_with_if_no_process_would_be_lost(sim, start):
    write(sim, sandbox_id := succeed(sim, Create(start(sim), drives=FIVE)))
    assert sim.calls.names("create").count("vmm.boot") == 1
    for operation in (Pause, Resume):
        succeed(sim, operation(sandbox_id))


@pytest.mark.parametrize(("start", "fitting"), [(start_command, 4), (snapshot, 3)])
def test_and_otherwise_are_refused_unless_the_client_gives_up_the_memory(sim, start, fitting):
    template, readable = start(sim), tuple(drive(f"/read{number}", read_only=True) for number in range(4))
    assert len(contents_of(sim, sim.do(Create(template, drives=FIVE[:fitting] + readable))).drives) == 8
    with pytest.raises(ConflictError, match='"memory": false'):
        sim.do(Create(template, drives=FIVE[: fitting + 1]))
    assert sim.calls.count("vmm.boot") == 1
    succeed(sim, Create(template, drives=FIVE[: fitting + 1], boot=True))


def test_what_no_boot_could_give_is_invalid(sim):
    sim.do(Snapshot(sim.do(Create(disk_mib=2, drives=FIVE[:4]))))
    for options, reason in (
        ({"disk_mib": 1}, "not shrink"),
        ({"drives": FIVE[3:]}, "already has a drive at '/3'"),
        ({"drives": tuple(drive(f"/more{number}") for number in range(5))}, "at most 8 drives"),
    ):
        with pytest.raises(InvalidError, match=reason):
            sim.do(Create("saved", **options))


def test_many_creates_with_a_drive_from_one_snapshot_restore_that_once(sim):
    create = Create(drives=(drive("/data", snapshot(sim), read_only=True),))
    sim.calls.made.clear()
    ids = [sim.finish(task) for task in [sim.begin(create.run, sim.agent) for _ in range(3)]]
    assert {contents_of(sim, each) for each in ids} == {create.begins_with(view(sim).templates)}
    assert sim.calls.count("vmm.restore") == len(ids) + 1


def test_null_asks_for_no_disks():
    body = '{"templateID": "base", "attachedDrives": null, "diskSizeMB": null}'
    assert bodies.Create.model_validate_json(body).request().start.disks is None


def test_a_review_sees_what_they_are_made_from(sim):
    sim.add_image("other")
    sim.do(Create(drives=(drive("/copy", "other"), drive("/empty", None))))
    assert sim.plugin.proposals[-1].drive_sources == ("other",)
