"""An ending is the host's fault if the host lost the sandbox's state, and never if its workload broke its guest."""

import signal

import pytest

from agentenv_host.plugin.errors import ConflictError, DamagedError, GuestError, HostError, WorkloadError
from agentenv_host.plugin.sandboxes import Reason
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.supervisor import Exit
from agentenv_host.plugin.templates import BASE
from agentenv_host.plugin.vmm import VmmIdentity
from agentenv_host.sandboxes.endings import EndedError
from agentenv_host.sandboxes.records import Query
from agentenv_host.state import metrics
from agentenv_host.templates.resolver import Start
from agentenv_host.vm.exit_reason import DiskFaultError
from tests.orchestration.contents import contents_of, snapshot_names, write
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.in_memory.supervisor import LAST_OUTPUT
from tests.orchestration.in_memory.vmm import InMemoryVmm
from tests.orchestration.operations import Create, Fork, Hibernate, Kill, Pause, Request, Resume, RollBack, Snapshot
from tests.orchestration.simulation import PARALLEL_STARTS
from tests.orchestration.test_lifecycle import ending_of

PANIC = Exit("status", 0)
BAD_READ = DiskFault("a read failed", fatal=False)


def damage(sim, sandbox_id, part="disk"):
    """The top layer of its last capture."""
    manifest = sim.run(sim.agent.catalog.peek, sim.records()[sandbox_id].snapshot_id)
    sim.host.damaged_layers.add(getattr(manifest, part)[-1].id)


def killed(sim, sandbox_id):
    sim.do(Kill(sandbox_id))
    return ending_of(sim, sandbox_id).ending


def error_of(sim, task):
    """Of the request, or of a fork's only child."""
    try:
        (error,) = sim.finish(task)
    except Exception as raised:
        error = raised
    return error


def stopping_during(sim, call, operation, exit, fault=None):
    """The newest VMM ends while the operation makes that call. Returns the error."""
    count, sim.calls.slow_s[call] = sim.calls.count(call), 1
    task = sim.begin(operation.run, sim.agent)
    sim.wait_until(lambda: sim.calls.count(call) > count)
    vmm = max(sim.host.live_vmms(), key=lambda process: process.pid)
    if fault:
        sim.host.disk_faults[vmm.slot] = fault
    vmm.die(exit)
    del sim.calls.slow_s[call]
    return error_of(sim, task)


def one_child(sandbox_id):
    return Fork(sandbox_id, 1)


# What the host has lost.


@pytest.mark.parametrize("part", ["disk", "memory_layers"])
@pytest.mark.parametrize(
    ("stop", "use"),
    [(Pause, Resume), (Pause, Snapshot), (Pause, Fork), (Hibernate, Request), (Hibernate, Pause), (Hibernate, Fork)],
)
def test_a_stopped_sandbox_that_lacks_a_layer_is_refused_and_its_end_is_the_hosts_fault(sim, sandbox, stop, use, part):
    sim.do(stop(sandbox))
    damage(sim, sandbox, part)
    before = sim.states()
    with pytest.raises(DamagedError):
        sim.do(use(sandbox))
    assert (sim.states(), snapshot_names(sim)) == (before, [])
    assert "is damaged" in sim.records()[sandbox].io_error
    assert killed(sim, sandbox).host_fault


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("stop", [Pause, Hibernate])
@pytest.mark.parametrize("reason", [Reason.KILLED, Reason.EXPIRED])
def test_so_it_is_if_nobody_has_asked_for_it(sim, stop, reason, is_damaged):
    write(sim, sandbox := sim.do(Create(timeout_s=10, policy={"paused_retention_s": 10})))
    sim.do(stop(sandbox))
    if is_damaged:
        damage(sim, sandbox)
    sim.do(Kill(sandbox)) if reason is Reason.KILLED else sim.wait(11)
    ending = ending_of(sim, sandbox).ending
    assert (ending.reason, ending.host_fault) == (reason, is_damaged)


@pytest.mark.parametrize("capture", [Pause, Hibernate, Snapshot, Fork])
def test_a_running_sandbox_that_lacks_a_layer_is_refused_a_capture_and_runs_on(sim, sandbox, capture):
    sim.do(Snapshot(sandbox, "earlier"))
    damage(sim, sandbox)
    before = write(sim, sandbox)
    with pytest.raises(DamagedError):
        sim.do(capture(sandbox))
    assert (sim.states(), snapshot_names(sim)) == ({sandbox: "running"}, ["earlier"])
    assert (contents_of(sim, sandbox), sim.vmm_of(sandbox).guest.is_frozen) == (before, False)
    assert killed(sim, sandbox).host_fault


def test_and_ends_at_its_timeout_rather_than_wait_for_ever_to_be_paused(sim):
    write(sim, sandbox := sim.do(Create(timeout_s=10, policy={"on_timeout": "pause"})))
    sim.do(Snapshot(sandbox))
    damage(sim, sandbox)
    sim.wait(11)
    ending = ending_of(sim, sandbox).ending
    assert (ending.reason, ending.host_fault) == (Reason.EXPIRED, True)


@pytest.mark.parametrize("first", [Request, Pause, Hibernate])
def test_a_damaged_snapshot_is_refused_to_a_create_and_to_a_rollback_which_touches_nothing(sim, sandbox, first):
    write(sim, other := sim.do(Create()))
    sim.do(Snapshot(other))
    damage(sim, other)
    sim.do(first(sandbox))
    before = sim.records(), sim.vmm_of(sandbox)
    for refused in (RollBack(sandbox), Create("saved")):
        with pytest.raises(DamagedError):
            sim.do(refused)
    assert (sim.records(), sim.vmm_of(sandbox)) == before
    assert not killed(sim, sandbox).host_fault


@pytest.mark.parametrize("call", ["vmm.restore", "envd.greet"])
@pytest.mark.parametrize("exit", [PANIC, Exit("signal", signal.SIGBUS)])
@pytest.mark.parametrize(("stop", "start"), [(Pause, Resume), (Hibernate, Request), (Pause, one_child)])
def test_a_vm_that_dies_of_a_bad_page_as_it_starts_is_not_blamed(sim, sandbox, stop, start, exit, call):
    sim.do(stop(sandbox))
    error = stopping_during(sim, call, start(sandbox), exit, BAD_READ)
    assert (type(error), BAD_READ.what in error.message) == (DiskFaultError, True)
    sim.restart()
    assert BAD_READ.what in killed(sim, sandbox).io_error


def test_nor_is_one_that_does_so_after_a_rollback(sim, sandbox):
    sim.do(Snapshot(sandbox))
    assert type(stopping_during(sim, "envd.greet", RollBack(sandbox), PANIC, BAD_READ)) is DiskFaultError
    assert killed(sim, sandbox).host_fault


@pytest.mark.parametrize(
    ("then", "host_fault"), [((), True), ((False,), False), ((True,), True), ((True, False), True)]
)
@pytest.mark.parametrize("call", ["vmm.restore", "envd.greet"])
def test_a_failed_resume_is_the_hosts_fault_until_all_has_been_restored(sim, sandbox, call, then, host_fault):
    sim.do(Pause(sandbox))
    sim.calls.armed.append(Fault(Kind.FAIL, call))
    with pytest.raises((HostError, GuestError)):
        sim.do(Resume(sandbox))
    for boot in then:
        sim.do(Resume(sandbox, boot=boot))
        sim.do(Pause(sandbox))
    assert killed(sim, sandbox).host_fault == host_fault


def test_a_resume_that_is_refused_is_the_hosts_fault_only_if_the_host_has_changed(sim, sandbox, monkeypatch):
    with pytest.raises(ConflictError, match="is running"):
        sim.do(Resume(sandbox))
    sim.do(Pause(sandbox))
    with pytest.raises(ConflictError, match="resized"):
        sim.run(sim.agent.orchestrator.resume, sandbox, 60, Start(cpu_count=2))
    assert sim.records()[sandbox].io_error is None
    monkeypatch.setattr(InMemoryVmm, "identity", lambda vmm: VmmIdentity(vmm.name, "1", "another"))
    with pytest.raises(ConflictError, match="processor"):
        sim.do(Resume(sandbox))
    assert killed(sim, sandbox).host_fault


def test_a_capture_that_fails_names_the_fault_of_its_disks(sim, sandbox):
    lost = DiskFault("the block server died", fatal=True)
    error = stopping_during(sim, "vmm.freeze", Pause(sandbox), Exit("signal", signal.SIGBUS), lost)
    assert (type(error), lost.what in error.message) == (HostError, True)
    assert ending_of(sim, sandbox).ending.reason is Reason.IO_ERROR


@pytest.mark.parametrize("junk", [b"\xff", b"]", b"0"])
@pytest.mark.parametrize("first", [Request, Pause])
def test_a_sandbox_whose_record_is_unreadable_is_ended_and_the_others_are_not(sim, sandbox, first, junk):
    other = sim.do(Create())
    sim.do(first(sandbox))
    sim.settle()
    row, text = sim.database.execute("SELECT rowid, record FROM sandboxes WHERE id = ?", (sandbox,)).fetchone()
    with sim.database.blobopen("sandboxes", "record", row) as record:
        record[text.index("access_token")] = junk[0]
        record[0] = junk[0] if junk == b"]" else record[0]
    with pytest.raises(DamagedError, match="restart the agent"):
        sim.run(sim.agent.orchestrator.search, Query(10))
    sim.restart()
    ended = ending_of(sim, sandbox)
    assert (ended.ending.host_fault, ended.template, sim.vmm_of(sandbox)) == (True, "base", None)
    assert sim.states() == {other: "running"}
    assert sim.database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("path", ["$.format", "$.egress.later"])
def test_one_that_only_a_later_release_can_follow_stops_the_agent_and_is_kept(sim, sandbox, path):
    def edit(expression):
        with sim.database:
            sim.database.execute(f"UPDATE sandboxes SET record = {expression}", (path,))

    sim.stop()
    edit("json_set(record, ?, 2)")
    with pytest.raises(ConflictError, match="upgrade agentenv-host"):
        sim.start()
    edit("json_remove(record, ?)")
    sim.start()
    assert sim.states() == {sandbox: "running"}


def test_a_rollback_that_finds_no_room_for_its_new_vm_succeeds_and_waits_for_a_request(sim, sandbox):
    saved = contents_of(sim, sandbox)
    sim.do(Snapshot(sandbox))
    write(sim, sandbox)
    sim.agent.node.admission.set_drained(True)
    sim.do(RollBack(sandbox))
    assert (sim.states(), sim.agent.node.admission.capacity().vm_count) == ({sandbox: "hibernated"}, 0)
    sim.agent.node.admission.set_drained(False)
    sim.do(Request(sandbox))
    assert contents_of(sim, sandbox) == saved


# What the workload has broken.


@pytest.mark.parametrize(("first", "start"), [(Pause, Resume), (Hibernate, Request), (Snapshot, RollBack)])
def test_a_guest_that_panics_as_it_is_restored_ends_as_if_it_had_never_stopped(sim, sandbox, first, start):
    sim.do(first(sandbox))
    error = stopping_during(sim, "envd.greet", start(sandbox), PANIC)
    assert (type(error), sim.states()) == (EndedError, {})
    ending, console = error.ended.ending, [line.text for line in error.ended.console]
    assert (ending.reason, ending.host_fault, console) == (Reason.GUEST_CRASH, False, [LAST_OUTPUT])


@pytest.mark.parametrize("clone", [one_child, lambda _: Create("saved")])
def test_a_clone_that_does_so_blames_the_workload_and_leaves_its_parent_alone(sim, sandbox, clone):
    sim.do(Snapshot(sandbox))
    sim.do(Pause(sandbox))
    assert isinstance(stopping_during(sim, "envd.greet", clone(sandbox), PANIC), WorkloadError)
    assert not killed(sim, sandbox).host_fault


def test_the_children_of_a_broken_guest_do_not_each_find_that_out(sim, sandbox):
    count, sim.calls.slow_s["envd.greet"] = sim.calls.count("envd.greet"), 1
    forking = sim.begin(Fork(sandbox, 20).run, sim.agent)
    sim.wait_until(lambda: sim.calls.count("envd.greet") == count + PARALLEL_STARTS)
    for vmm in set(sim.host.live_vmms()) - {sim.vmm_of(sandbox)}:
        vmm.die(PANIC)
    assert all(isinstance(child, WorkloadError) for child in sim.finish(forking))
    assert sim.calls.count("envd.greet") == count + PARALLEL_STARTS


@pytest.mark.parametrize("own_capture", [False, True])
def test_no_workload_is_blamed_for_a_capture_that_the_host_made(sim, own_capture):
    sim.prepare(own_capture=own_capture)
    assert type(stopping_during(sim, "envd.greet", Create(), PANIC)) is GuestError
    assert type(stopping_during(sim, "envd.greet", Create(disk_mib=2), PANIC)) is GuestError


def test_nor_when_a_snapshot_is_just_that_capture(sim, sandbox):
    sim.do(Pause(sandbox))
    sim.do(RollBack(sandbox, BASE))
    sim.do(Snapshot(sandbox))
    assert type(stopping_during(sim, "envd.greet", Create("saved"), PANIC)) is GuestError


@pytest.mark.parametrize("then", [None, Resume, one_child])
def test_nor_after_a_rollback_to_one(sim, sandbox, then):
    if then:
        sim.do(Pause(sandbox))
    sim.do(RollBack(sandbox, BASE))
    start = then(sandbox) if then else RollBack(sandbox, BASE)
    assert type(stopping_during(sim, "envd.greet", start, PANIC)) is GuestError
    assert killed(sim, sandbox).host_fault


def test_nor_for_a_kernel_that_does_not_boot(sim, sandbox):
    sim.do(Pause(sandbox, memory=False))
    assert type(stopping_during(sim, "envd.wait_until_booted", Resume(sandbox), PANIC)) is GuestError
    assert killed(sim, sandbox).host_fault


@pytest.mark.parametrize("capture", [Pause, Snapshot, Fork])
def test_a_guest_that_panics_as_it_is_captured_has_simply_ended(sim, sandbox, capture):
    error = stopping_during(sim, "vmm.freeze", capture(sandbox), PANIC)
    assert (type(error), error.ended.ending.host_fault) == (EndedError, False)


# Metrics.


def test_metrics_tell_whose_fault_it_was(sim, sandbox):
    def counts():
        samples = [sample for family in metrics.REGISTRY.collect() for sample in family.samples]
        names = "agentenv_operation_failures_total", "agentenv_endings_by_fault_total"
        return {tuple(sample.labels.values()): sample.value for sample in samples if sample.name in names}

    before = counts()
    assert {("create", "host"), ("host_oom", "true"), ("killed", "true")} <= before.keys()
    error_of(sim, sim.begin(Create("bsae").run, sim.agent))
    sim.do(Kill(sim.do(Create())))
    sim.do(Snapshot(sandbox))
    stopping_during(sim, "envd.greet", one_child(sandbox), PANIC)
    sim.do(Pause(sandbox))
    damage(sim, sandbox)
    error_of(sim, sim.begin(Create("saved").run, sim.agent))
    sim.do(Kill(sandbox))
    assert {
        labels: count - before.get(labels, 0) for labels, count in counts().items() if count != before.get(labels)
    } == {
        ("create", "caller"): 1,
        ("create", "host"): 1,
        ("fork", "workload"): 1,
        ("killed", "false"): 1,
        ("killed", "true"): 1,
    }
