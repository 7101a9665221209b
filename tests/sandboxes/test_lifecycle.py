import pytest

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.sandboxes.lifecycle import TRANSITIONS, Event, State, after

RESTING = {State.RUNNING, State.PAUSED, State.HIBERNATED, State.GONE}


@pytest.mark.parametrize("state", sorted(set(State) - RESTING))
def test_a_passing_state_ends_at_rest_and_takes_no_request(state):
    assert {event for source, event in TRANSITIONS if source is state} == {Event.DONE, Event.FAILED}
    assert {after(state, Event.DONE), after(state, Event.FAILED)} <= RESTING


def test_a_failed_transition_returns_to_where_it_began():
    for (source, _), passing in TRANSITIONS.items():
        if passing not in RESTING:
            assert after(passing, Event.FAILED) is source


def test_what_the_table_lacks_is_a_conflict():
    with pytest.raises(ConflictError, match="cannot pause a sandbox that is paused"):
        after(State.PAUSED, Event.PAUSE)
