import pytest

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.sandboxes.lifecycle import TRANSITIONS, Event, State, after

RESTING = {State.RUNNING, State.PAUSED, State.HIBERNATED, State.GONE}


@pytest.mark.parametrize("state", sorted(set(State) - RESTING | {State.GONE}))
def test_a_transient_state_takes_no_request_and_nor_does_the_last(state):
    assert [event for source, event in TRANSITIONS if source is state] == []


def test_what_the_table_lacks_is_a_conflict():
    with pytest.raises(ConflictError, match="cannot pause a sandbox that is paused"):
        after(State.PAUSED, Event.PAUSE)
