import pytest

from agentenv_host.plugin.errors import CapacityError, DeniedError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.sandboxes import Proposal, Summary
from team_quota.quota import QuotaSettings, enforce

SETTINGS = QuotaSettings(limits={"red": 2, "blue": 1})


def proposal(metadata, *others):
    """Each of `others` is a team and a state."""
    summaries = [Summary("other", state, "base", {"team": team}, 1, 512) for team, state in others]
    return Proposal("create", "new", summaries, "base", metadata, {}, 60, EgressPolicy(), None, None)


def test_a_team_is_held_to_its_own_limit():
    others = [("red", "running"), ("blue", "running")]
    enforce(SETTINGS, proposal({"team": "red"}, *others))
    with pytest.raises(CapacityError, match="team blue is at its limit of 1"):
        enforce(SETTINGS, proposal({"team": "blue"}, *others))


@pytest.mark.parametrize("state", ["proposed", "hibernated"])
def test_what_may_run_without_another_review_counts(state):
    with pytest.raises(CapacityError):
        enforce(SETTINGS, proposal({"team": "blue"}, ("blue", state)))


@pytest.mark.parametrize("metadata", [{}, {"team": "green"}])
def test_a_known_team_is_needed_once_there_are_limits(metadata):
    enforce(QuotaSettings(), proposal(metadata))
    with pytest.raises(DeniedError, match="one of blue, red"):
        enforce(SETTINGS, proposal(metadata))
