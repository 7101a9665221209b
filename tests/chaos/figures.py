"""Says how hard a chaos run has tried. No I/O."""

from collections import Counter

from tests.chaos.history import APPEND, DESCRIBE, KINDS, RESUME


def figures(history):
    calls = sorted((call for call in history.calls if call.began < history.healed_at), key=lambda call: call.ended)
    outcomes = Counter((call.kind, _outcome(call)) for call in calls)

    def counts(kinds):
        return ", ".join(f"{sum(outcomes[kind, each] for kind in kinds)} {each}" for each in _OUTCOMES)

    nodes, endings, moves, rescues, late_replies = {}, {}, 0, 0, 0
    for call in calls:
        if call.kind == RESUME and call.succeeded and (before := nodes.get(call.subject, call.node)) != call.node:
            moves += 1
            rescues += any(_is_out(fault, before, call) for fault in history.faults)
        if call.node and call.kind != DESCRIBE:
            nodes |= dict.fromkeys(call.made or [call.subject], call.node)
        if call.ending:
            endings.setdefault(call.subject, call)
        elif call.kind == APPEND and call.succeeded and call.subject in endings:
            late_replies += call.began > endings[call.subject].ended
    return {
        "seconds": round(history.healed_at),
        "operations": counts(KINDS),
        **{kind: counts([kind]) for kind in KINDS},
        "faults": dict(sorted(Counter(fault.name for fault in history.faults).items())),
        "replies that said stored": sum(call.stored for call in calls),
        "resumes on another node": f"{moves}, {rescues} of them while the last one was out",
        "endings": dict(Counter(call.ending for call in endings.values())),
        "replies of guests that had been given up": late_replies,
    }


_OUTCOMES = "succeeded", "refused", "unknown"


def _outcome(call):
    return "succeeded" if call.succeeded else "refused" if call.was_refused else "unknown"


def _is_out(fault, node, call):
    return fault.is_node_outage and fault.target == node and fault.began < call.began < fault.ended
