"""The changes of state that plugins and clients of the first release can see. Its table had exactly these."""

RELEASED = {
    (before, after)
    for before, afters in {
        None: ("starting",),
        "starting": ("running", "gone"),
        "running": ("capturing", "pausing", "rewinding", "hibernating", "gone"),
        "capturing": ("running",),
        "pausing": ("paused", "running"),
        "rewinding": ("hibernated", "running"),
        "paused": ("resuming", "gone"),
        "resuming": ("running", "paused"),
        "hibernating": ("hibernated", "running"),
        "hibernated": ("waking", "paused", "gone"),
        "waking": ("running", "hibernated"),
    }.items()
    for after in afters
}


def published(sim):
    return {(each.before, each.sandbox.state) for each in sim.transitions()}


def states_of(sim, sandbox_id):
    return [each.sandbox.state for each in sim.transitions() if each.sandbox.sandbox_id == sandbox_id]


def assert_transitions_are_sound(sim):
    assert published(sim) <= RELEASED
    new_ids = [each.sandbox.sandbox_id for each in sim.transitions() if each.before is None]
    assert len(new_ids) == len(set(new_ids)), "an id was given out twice"
