from agentenv_host.plugin.connections import MAX_ENTRIES, Attempts, ConnectionLog


def attempt(port, *, allowed=True, at=1):
    return Attempts(allowed, "tcp", "203.0.113.1", port, None, 1, at, at)


def test_repeats_are_counted_and_neither_outcome_crowds_out_the_other():
    log = ConnectionLog().plus(map(attempt, range(MAX_ENTRIES + 5)))
    log = ConnectionLog.model_validate_json(log.model_dump_json()).plus(
        [attempt(0, at=2), attempt(0, allowed=False)], 1
    )
    first, *_, last = log.entries
    assert (len(log.entries), log.omitted, last.allowed) == (MAX_ENTRIES + 1, 6, False)
    assert (first.count, first.first_at, first.last_at) == (2, 1, 2)
