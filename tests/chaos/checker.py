"""Finds what is wrong in the history of a chaos run. A pure function of it.

Each guest keeps a log, and each append returns all of it. A VM only adds to its log, and a pause carries the log to the
next VM. So a sandbox has *run twice* if, of two of its replies, neither continues the other: then two VMs went on from
the same past, at once or one after the other.

A node that is frozen or cut off cannot know that it has been given up. It may go on serving a sandbox that the others
report as ended, until it is back. That is not running twice, since no other VM of that sandbox ever starts.

To check a saved history: python -m tests.chaos.checker FILE
"""

import itertools
import math
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.history import APPEND, CREATE, DELETE, JSON, KILL, PAUSE, RESUME

RAN_TWICE, OUTLIVED_ITS_END = "ran twice", "outlived its end"
STORED_AND_LOST, LOST_WITHOUT_CAUSE, LOST_DATA, UNUSABLE = (
    "stored and lost",
    "lost without cause",
    "lost data",
    "unusable",
)
LEAKED = "leaked"


@dataclass(frozen=True)
class Violation:
    rule: str
    subject: str
    evidence: str


def violations(history):
    about, origins = defaultdict(list), {}
    for call in sorted(history.calls, key=lambda call: call.began):
        about[call.subject].append(call)
        origins |= dict.fromkeys(call.made, call)
    found = [*_vms(history), *_leaks(history)]
    for subject in sorted(about.keys() | origins.keys()):
        calls = about[subject]
        evidence = itertools.chain(
            _one_log(calls),
            _whole_log(calls, _inherited(subject, about, origins)),
            _ending(history, calls, origins.get(subject)),
            _usable(history, calls) if subject in origins else (),
        )
        first_of_each = dict(reversed(list(evidence)))
        found += [Violation(rule, subject, text) for rule, text in first_of_each.items()]
    return found


def _appends(calls):
    return [call for call in calls if call.kind == APPEND and call.succeeded]


def _starts_with(log, start):
    return log[: len(start)] == start


def _one_log(calls):
    in_order = sorted(_appends(calls), key=lambda call: len(call.memory))
    for first, second in itertools.pairwise(in_order):
        if not _starts_with(second.memory, first.memory):
            yield RAN_TWICE, f"neither log continues the other: {first} and {second}"


def _inherited(subject, about, origins):
    """What its source had been seen to hold before it was made."""
    if not (origin := origins.get(subject)):
        return ()
    seen = [call.memory for call in _appends(about[origin.subject]) if call.ended < origin.began]
    return max([_inherited(origin.subject, about, origins), *seen], key=len)


def _whole_log(calls, inherited):
    for call in _appends(calls):
        if call.disk != call.memory or call.memory[-1:] != (call.number,):
            yield LOST_DATA, f"its memory, its disk and the request disagree: {call}"
        if not _starts_with(call.memory, inherited):
            yield LOST_DATA, f"its source had {inherited}: {call}"


def _is_end(call):
    return bool(call.ending) or (call.kind == KILL and call.succeeded)


def _ending(history, calls, origin):
    def outage_spans(first, last):
        outages = (fault for fault in history.faults if fault.is_node_outage)
        return any(fault.began < first and last < fault.ended + history.rejoin_s for fault in outages)

    if not (ends := [call for call in calls if _is_end(call)]):
        return
    end = min(ends, key=lambda call: call.ended)
    lives = [call for call in calls if call.kind in (APPEND, RESUME) and call.succeeded]
    if lives and lives[-1].began > end.ended and not outage_spans(end.ended, lives[-1].began):
        yield OUTLIVED_ITS_END, f"{lives[-1]} came after {end}"

    # A node that was cut off may have ended it for another reason than the rest did, so the first report counts.
    is_killed = any(call.kind == KILL and call.began < end.ended for call in calls)
    if end.succeeded or (end.ending == "killed" and is_killed):
        return
    last_alive = max((call.began for call in [*lives, origin] if call and call.began < end.ended), default=-math.inf)
    if proof := _proof_of_storage(history, calls, end):
        yield STORED_AND_LOST, f"nothing resumed it between {proof} and {end}"
    elif end.ending not in ("node_lost", "unknown") or not outage_spans(end.ended, last_alive):
        yield LOST_WITHOUT_CAUSE, f"no kill and no outage of a node explains {end}"


def _proof_of_storage(history, calls, end):
    """A reply that said `stored` after a pause, if no resume can have taken effect between that pause and the end."""
    resumes = [call for call in calls if call.kind == RESUME and not call.was_refused and call.began < end.ended]
    resumed_by = max((call.ended + (0 if call.succeeded else history.late_s) for call in resumes), default=-math.inf)
    pauses = [call.ended for call in calls if call.kind == PAUSE and call.succeeded and call.began > resumed_by]
    return next((call for call in calls if call.stored and call.began > min(pauses, default=math.inf)), None)


def _usable(history, calls):
    """Once all is healed, a sandbox that has not ended answers, and a snapshot that nobody deleted can be started."""
    kept_until = min((call.began for call in calls if call.kind in (KILL, DELETE) and call.succeeded), default=math.inf)
    may_be_deleted = any(call.kind == DELETE and call.began < history.healed_at for call in calls)
    if (
        kept_until < history.healed_at
        or may_be_deleted
        or any(call.ending for call in calls if call.began < kept_until)
    ):
        return
    audit = [call for call in calls if history.healed_at < call.began < kept_until]
    if not any(call.kind in (APPEND, CREATE) and call.succeeded for call in audit):
        yield UNUSABLE, f"the audit's last try was {audit[-1] if audit else None}"


def _vms(history):
    for sandbox_id, count in Counter(itertools.chain(*history.holders.values())).items():
        if count > 1:
            yield Violation(RAN_TWICE, sandbox_id, f"it runs on {count} nodes of a healed cluster")
    for node, count in history.vms.items():
        if count != len(history.holders[node]):
            yield Violation(LEAKED, node, f"it has {count} VMs for {history.holders[node]}")


def _leaks(history):
    for name in sorted(set(history.at_last) - set(history.at_first)):
        yield Violation(LEAKED, name, "it outlasted all sandboxes and snapshots")


if __name__ == "__main__":
    found = violations(JSON.validate_json(Path(sys.argv[1]).read_bytes()))
    print(*found, f"{len(found)} violations", sep="\n")
    sys.exit(bool(found))
