"""Random histories of one host: operations alone and at once, faults, and restarts of the agent."""

import random
import sys
from collections import Counter
from contextlib import ExitStack

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from agentenv_host.plugin.supervisor import Exit
from agentenv_host.plugin.templates import BASE
from agentenv_host.vm.pool import LOADED_FOR_S
from tests.orchestration.atomicity import perform
from tests.orchestration.census import assert_all_accounted_for, assert_nothing_is_left
from tests.orchestration.contents import Seen, snapshot_names, view, write
from tests.orchestration.in_memory.calls import Fault, Kind, can_happen
from tests.orchestration.operations import (
    Create,
    DeleteSnapshot,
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
from tests.orchestration.simulation import simulation
from tests.orchestration.transitions import assert_transitions_are_sound

OPERATIONS = 2000
MAX_ROUNDS = 20
MAX_VMS = 5
MAX_ARMED = 4
IMAGE = "image"
"""It always starts on the shared guest. `base` has a capture of its own at times."""
DISKS = (
    *({},) * 3,
    {"disk_mib": 2},
    {"drives": (drive("/write", IMAGE),)},
    {"disk_mib": 3, "drives": (drive("/more"), drive("/read", IMAGE, read_only=True))},
)
LATENCIES_S = 0.0002, 0.001, 0.001, 0.003, 0.01, 0.05

START_FAILURES = (
    *(
        ("create", call)
        for call in ("network.attach", "vmm.restore", "vmm.thaw", "vmm.announce_root_size", "envd.greet")
    ),
    *((operation, "database.save_records") for operation in ("create", "fork", "resume")),
    *(("prepare", call) for call in ("storage.prepare_disk", "vmm.start_ahead", "vmm.load_ahead")),
    *(("clear", call) for call in ("storage.release", "database.free_slot")),
    ("resume", "database.reassign_slot"),
    ("warm_up", "envd.warm_up"),
    ("kill", "supervisor.end"),
)
"""Between them these need every step that undoes a start."""
ENOUGH = {
    "operations": OPERATIONS,
    "succeeded": OPERATIONS // 2,
    "restarts": 50,
    "on the shared guest": 100,
    "on an own capture": 10,
    "with more disks": 40,
    "dead spares": 5,
    "refused forks with a spare": 5,
    **dict.fromkeys(START_FAILURES, 1),
}
"""The test goes on until it has seen this much, so that no version of Hypothesis can draw a history that tests less."""
CALLS = [
    f"{provider}.{method}"
    for provider, methods in {
        "supervisor": "run amend end output",
        "jail": "expose_all remove",
        "network": "attach set_policy release",
        "storage": "prepare_disk attach_disk attach_read_only attach_memory release faults"
        " flush_disk switch_disk seal_disk rebase_disk write_layer",
        "vmm": "start_ahead load_ahead boot restore attach announce_root_size freeze thaw capture disconnect",
        "envd": "wait_until_booted greet sync close",
        "database": "claim_slot reassign_slot free_slot save_records add_ending name_snapshot",
    }.items()
    for method in methods.split()
]
NEEDS = {Resume: ("paused", Pause), Request: ("hibernated", Hibernate), Hibernate: ("running", Kill)}
"""The state in which it has an effect, and what to do instead if no sandbox is in that."""

picks = st.sampled_from(range(6))
start_failures = st.tuples(st.sampled_from([Kind.FAIL, Kind.FAIL_AFTER, Kind.CANCEL]), st.sampled_from(START_FAILURES))
any_faults = st.tuples(st.sampled_from(Kind), st.tuples(st.none(), st.sampled_from(CALLS)))
faults = st.one_of(st.none(), start_failures, any_faults)
kinds = st.sampled_from(
    [Create, Fork, Pause, Resume, Snapshot, RollBack, Hibernate, Request, Kill, Resume, Pause, Kill, DeleteSnapshot]
)
requests = st.tuples(kinds, picks, picks)


class Host(RuleBasedStateMachine):
    def __init__(self, totals):
        super().__init__()
        self._totals = totals
        self._stack = ExitStack()
        self._sim = sim = self._stack.enter_context(simulation())
        sim.configure("capacity", max_vms=MAX_VMS, max_wait_s=0.1)
        sim.add_image(IMAGE)
        sim.calls.is_exempt = self._is_exempt
        self._fired_before = 0

    @initialize(latency_seed=picks, spares=st.sampled_from([(3, 2, 1), (2, 1, 1), (2, 2, 2), (1, 0, 0), (0, 0, 0)]))
    def set_up(self, latency_seed, spares):
        chooser = random.Random(latency_seed)
        self._sim.calls.latency_s = lambda: chooser.choice(LATENCIES_S)
        self._sim.configure("pool", **dict(zip(("slots", "vmms", "loaded"), spares, strict=True)))

    @rule(pick=picks, last=st.sampled_from(["allowed", "vetoed", "offline", "dead VMM", "disks"]), fault=faults)
    def create_thrice(self, pick, last, fault):
        """Which is what makes the pool load a snapshot, and use it."""
        templates = [BASE, *snapshot_names(self._sim), IMAGE]
        self._arm(fault)
        for how in ("allowed", "allowed", last):
            if len(running := self._ids("running")) == MAX_VMS:
                self._perform(Kill(running[pick % len(running)]))
            if how == "dead VMM":
                for vmm in [vmm for vmm in self._sim.host.live_vmms() if not (vmm.guest and vmm.guest.identity)]:
                    vmm.die(Exit("signal", 9))
                    self._totals["dead spares"] += 1
            options = {"vetoed": how == "vetoed", "online": how != "offline", **(DISKS[-1] if how == "disks" else {})}
            self._perform(Create(templates[pick % len(templates)], **options))

    @rule(wanted=st.lists(requests, min_size=2, max_size=5), fault=faults)
    def operate_in_turn(self, wanted, fault):
        self._arm(fault)
        for request in wanted:
            self._perform(self._operation(*request))

    @rule(
        wanted=st.lists(requests, min_size=2, max_size=4),
        gap_s=st.sampled_from([0, 0.002, 0.03, 0.3]),
        ending=st.sampled_from([None, None, None, "crash", "stop"]),
        fault=faults,
    )
    def operate_at_once(self, wanted, gap_s, ending, fault):
        operations = []
        for operation in (self._operation(*request) for request in wanted):
            sharing = [each for each in (*operations, operation) if each.template == operation.template]
            if len(sharing) == 1 or not any(isinstance(each, Snapshot) for each in sharing):  # the model has no order
                operations.append(operation)
        self._arm(fault)
        self._totals["at once"] += len(operations)
        self._perform(*operations, gap_s=gap_s, then=ending and (lambda _: self._end_agent(ending)))

    @precondition(lambda self: self._ids("running"))
    @rule(pick=picks)
    def start_as_a_drain_begins(self, pick):
        """The fork is refused after its ids have been published, and the rollback after its old VM has stopped."""
        sandbox_id = (running := self._ids("running"))[pick % len(running)]
        self._perform(Snapshot(sandbox_id, "a"))
        _, vmms, loaded = self._sim.agent.node.pool.counts
        self._totals["refused forks with a spare"] += vmms > loaded
        self._sim.agent.node.admission.set_drained(True)
        self._perform(Fork(sandbox_id, 1), Create(), RollBack(sandbox_id, "a"))
        self._sim.agent.node.undrain()
        self._perform(Create("a"))

    @rule(
        event=st.sampled_from(["crash", "stop", "time passes", "a VMM dies", "reboot", "drain", "gc", "own capture"]),
        pick=picks,
    )
    def undergo(self, event, pick):
        sim = self._sim
        armed, sim.calls.armed = sim.calls.armed, []
        expected = view(sim).sandboxes
        match event:
            case "crash" | "stop":
                self._end_agent(event)
                sim.start()
            case "time passes":
                sim.wait(LOADED_FOR_S + 1)
            case "a VMM dies" if running := self._ids("running"):
                sim.vmm_of(victim := running[pick % len(running)]).die(Exit("signal", 11))
                sim.wait(2)
                del expected[victim]
            case "reboot":
                sim.reboot()
                expected = {each: seen for each, seen in expected.items() if seen.state != "running"}
            case "drain":
                sim.run(sim.agent.node.drain)
                sim.agent.node.undrain()
                expected = {each: Seen("paused", seen.contents) for each, seen in expected.items()}
            case "gc":
                sim.run(sim.agent.node.collect_garbage, emptying_cache=True)
            case "own capture" if len(self._ids("running")) < MAX_VMS:
                sim.prepare(own_capture=True)
        assert_all_accounted_for(sim)
        assert view(sim).sandboxes == expected
        sim.calls.armed = armed

    def teardown(self):
        with self._stack:
            self._totals.update((each.operation, each.call) for each in self._sim.calls.fired if each.kind != "crash")
            self._totals["faults"] += len(self._sim.calls.fired)
            self._sim.calls.armed.clear()
            if not sys.exception():
                assert_nothing_is_left(self._sim)
                assert_transitions_are_sound(self._sim)

    def _end_agent(self, how):
        self._totals["restarts"] += 1
        self._sim.crash() if how == "crash" else self._sim.stop()

    def _arm(self, fault):
        """It waits for its call, however many steps that takes."""
        if fault:
            kind, (operation, call) = fault
            armed = Fault(kind if can_happen(kind, call) else Kind.FAIL, call, operation)
            self._sim.calls.armed = [*self._sim.calls.armed, armed][-MAX_ARMED:]

    def _is_exempt(self, operation, call):
        """A VM that cannot be adopted is lost, and one that fails to thaw after another failure stays frozen."""
        return operation == "recover" or (call == "vmm.thaw" and len(self._sim.calls.fired) > self._fired_before)

    def _ids(self, wanted=None):
        return sorted(each for each, state in self._sim.states().items() if wanted in (None, state))

    def _operation(self, kind, pick, option):
        names, is_unusual = snapshot_names(self._sim), option == 5
        name = names[option % len(names)] if names else "absent"
        if kind in (RollBack, DeleteSnapshot) and not names:
            kind = Snapshot
        state, instead = NEEDS.get(kind, (None, kind))
        kind, ids = (kind, self._ids(state)) if self._ids(state) else (instead, self._ids())
        if kind is DeleteSnapshot:
            return DeleteSnapshot(name)
        if kind is Create or not ids:
            template, disks = name if pick % 2 else IMAGE if pick else BASE, DISKS[(pick + option) % len(DISKS)]
            return Create(template, boot=is_unusual, online=pick != 2, vetoed=pick == 4, **disks)
        sandbox_id = ids[pick % min(len(ids), 3)]
        if self._sim.vmm_of(sandbox_id):
            write(self._sim, sandbox_id)
        options = {
            Fork: {"count": 1 + option % 3},
            Pause: {"memory": not is_unusual},
            Resume: {"boot": is_unusual},
            Snapshot: {"template": "ab"[option % 2], "memory": not is_unusual},
            RollBack: {"template": name, "boot": is_unusual},
        }
        return kind(sandbox_id, **options.get(kind, {}))

    def _perform(self, *operations, **options):
        self._fired_before = len(self._sim.calls.fired)
        attempts = perform(self._sim, *operations, **options)
        self._totals["operations"] += len(attempts)
        self._totals["succeeded"] += sum(attempt.succeeded for attempt in attempts)
        for attempt in attempts:
            if attempt.succeeded and isinstance(create := attempt.operation, Create):
                self._count_create(create, attempt.result)

    def _count_create(self, create, sandbox_id):
        query = """
            SELECT key FROM sandboxes JOIN cached_snapshots AS cached ON cached.snapshot_id = memory_snapshot_id
            WHERE id = ?
        """
        for (key,) in self._sim.database.execute(query, (sandbox_id,)).fetchall():
            self._totals["on the shared guest" if key.startswith("guest") else "on an own capture"] += 1
        self._totals["with more disks"] += bool(create.disk_mib or create.drives)


def test_every_operation_is_whole_or_absent_and_nothing_is_left_held(monkeypatch, record_property):
    # Or Hypothesis would draw on the literals of every module that is loaded, and other tests would change this one.
    monkeypatch.setattr(HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None, raising=False)
    each_round = settings(
        max_examples=10,
        stateful_step_count=25,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    totals = Counter()
    for number in range(MAX_ROUNDS):
        run_state_machine_as_test(seed(number)(lambda: Host(totals)), settings=each_round)
        if not (lacking := [name for name, least in ENOUGH.items() if totals[name] < least]):
            break

    for name in ("operations", "succeeded", "at once", "faults", "restarts", "on the shared guest"):
        record_property(name, totals[name])
    assert totals["operations"] >= OPERATIONS
    assert lacking == []
