"""The checker finds each violation that is planted in a history, and none where the cluster kept its promises."""

from dataclasses import replace

import pytest

from tests.chaos import checker
from tests.chaos.history import (
    APPEND,
    CREATE,
    DELETE,
    DESCRIBE,
    FORK,
    JSON,
    KILL,
    PAUSE,
    RESUME,
    SNAPSHOT,
    Call,
    Fault,
    History,
)

HEALED = 1000


def call(kind, at, status=200, subject="s", **fields):
    return Call(kind, subject, at, at + 1, status, **fields)


def append(at, *log, subject="s"):
    return call(APPEND, at, subject=subject, number=log[-1], memory=log, disk=log)


def ended(at, reason, subject="s"):
    return call(DESCRIBE, at, 404, subject, ending=reason)


def outage(began, ended):
    return Fault("node cut off", "a", began, ended, is_node_outage=True)


def history(*calls, faults=(), **fields):
    """Of a sandbox `s` that has logged 1."""
    start = [call(CREATE, 0, subject="template", made=("s",)), append(2, 1)]
    return History(late_s=30, rejoin_s=5, calls=[*start, *calls], faults=list(faults), healed_at=HEALED, **fields)


KILLED = call(KILL, 900)
STORED = call(PAUSE, 10), call(DESCRIBE, 12, stored=True)
LOST, OUTAGE = ended(110, "node_lost"), [outage(100, 120)]
FORKED = call(FORK, 10, made=("child",)), KILLED, call(KILL, 900, subject="child")
SNAPSHOTTED = call(SNAPSHOT, 10, made=("mark",)), KILLED
CLONED = call(CREATE, HEALED + 1, subject="mark", made=("clone",)), call(KILL, HEALED + 9, subject="clone")

SOUND = {
    "replies that overtake each other": history(append(10, 1, 3, 2), append(10.5, 1, 3), KILLED),
    "an append whose reply was lost": history(call(APPEND, 10, None), append(20, 1, 2, 3), KILLED),
    "a sandbox that the audit uses": history(
        append(HEALED + 1, 1, 2), call(KILL, HEALED + 3), ended(HEALED + 5, "killed")
    ),
    "a kill whose reply was lost": history(*STORED, call(KILL, 20, None), ended(30, "killed")),
    "a running sandbox lost with its node": history(LOST, faults=OUTAGE),
    "one lost before it was stored": history(call(PAUSE, 10), call(DESCRIBE, 12), LOST, faults=OUTAGE),
    "one lost after a resume": history(*STORED, call(RESUME, 20), LOST, faults=OUTAGE),
    "one lost after a resume without a reply": history(*STORED, call(RESUME, 20, None), LOST, faults=OUTAGE),
    "or after such a resume that came late": history(call(RESUME, 5, None), *STORED, LOST, faults=OUTAGE),
    "a node that is cut off serves on": history(LOST, append(115, 1, 2), append(123, 1, 2, 3), faults=OUTAGE),
    "a child and its parent go their own ways": history(*FORKED, append(20, 1, 2), append(20, 1, 3, subject="child")),
    "a clone has its snapshot's log": history(*SNAPSHOTTED, *CLONED, append(HEALED + 3, 1, 2, subject="clone")),
    "a snapshot that may have been deleted": history(*SNAPSHOTTED, call(DELETE, 20, None, "mark")),
    "only base is left": history(KILLED, at_first=["layers/a", "layers/b"], at_last=["layers/a"]),
    "a VM for each sandbox": history(KILLED, holders={"a": ["x"], "b": ["y"]}, vms={"a": 1, "b": 1}),
}
PLANTED = {
    checker.RAN_TWICE: {
        "two VMs at once": history(append(10, 1, 2), append(10, 1, 3), append(12, 1, 2, 4), KILLED),
        "a resume from an older pause": history(append(10, 1, 2, 3), append(20, 1, 4), KILLED),
        "an outage is no excuse": history(append(105, 1, 2), append(110, 1, 3), KILLED, faults=OUTAGE),
        "two nodes have it": history(KILLED, holders={"a": ["x"], "b": ["x"]}, vms={"a": 1, "b": 1}),
    },
    checker.OUTLIVED_ITS_END: {
        "it answers after its kill": history(call(KILL, 10), append(20, 1, 2)),
        "it resumes after its kill": history(*STORED, call(KILL, 20), call(RESUME, 30)),
        "an outage that began later is no excuse": history(call(KILL, 10), append(110, 1, 2), faults=OUTAGE),
    },
    checker.STORED_AND_LOST: {
        "with its node": history(*STORED, LOST, faults=OUTAGE),
        "without a trace": history(*STORED, ended(HEALED + 1, "unknown"), faults=OUTAGE),
        "after a resume that was refused": history(*STORED, call(RESUME, 20, 503), LOST, faults=OUTAGE),
        "by a kill that nobody sent": history(*STORED, ended(20, "killed")),
        "after its second pause": history(
            *STORED, call(RESUME, 20), call(PAUSE, 30), call(DESCRIBE, 32, stored=True), LOST
        ),
    },
    checker.LOST_WITHOUT_CAUSE: {
        "no node was out": history(LOST, faults=[Fault("etcd member killed", "leader", 100, 120, False)]),
        "it had outlasted that outage": history(append(50, 1, 2), LOST, faults=[outage(20, 30)]),
        "no outage explains an I/O error": history(ended(110, "io_error"), faults=OUTAGE),
    },
    checker.LOST_DATA: {
        "from the disk": history(replace(append(10, 1, 2), disk=(2,)), KILLED),
        "the append itself": history(replace(append(10, 1), number=2), KILLED),
        "in a fork": history(*FORKED, append(20, 2, subject="child")),
        "in a snapshot": history(*SNAPSHOTTED, *CLONED, append(HEALED + 3, 2, subject="clone")),
    },
    checker.UNUSABLE: {
        "a sandbox": history(
            *STORED, call(RESUME, HEALED + 1, 500), call(KILL, HEALED + 3), ended(HEALED + 5, "killed")
        ),
        "a sandbox that the audit overlooked": history(),
        "a snapshot": history(*SNAPSHOTTED, call(CREATE, HEALED + 1, 404, "mark")),
    },
    checker.LEAKED: {
        "an object": history(KILLED, at_first=["layers/a"], at_last=["layers/a", "manifests/m"]),
        "a VM": history(KILLED, holders={"a": []}, vms={"a": 1}),
    },
}


def broken_rules(history):
    return {violation.rule for violation in checker.violations(JSON.validate_json(JSON.dump_json(history)))}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_history_passes(name):
    assert not broken_rules(SOUND[name])


@pytest.mark.parametrize(("rule", "name"), [(rule, name) for rule, cases in PLANTED.items() for name in cases])
def test_a_planted_violation_is_found(rule, name):
    assert broken_rules(PLANTED[rule][name]) == {rule}


def test_a_node_that_is_back_must_end_what_was_given_up():
    assert checker.OUTLIVED_ITS_END in broken_rules(history(LOST, append(130, 1, 2), faults=OUTAGE))
