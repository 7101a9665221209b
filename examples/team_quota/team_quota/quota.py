"""The [team_quota] table, and what it allows. No I/O."""

from collections import Counter
from collections.abc import Iterable

from pydantic import Field, NonNegativeInt

from agentenv_host.plugin.errors import CapacityError, DeniedError
from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.sandboxes import Proposal, Summary

TEAM_KEY = "team"


class QuotaSettings(Settings):
    table = "team_quota"
    live = True
    limits: dict[str, NonNegativeInt] = Field(default={})
    """For each team, how many sandboxes it may have that are not paused."""


def count_by_team(sandboxes: Iterable[Summary]) -> Counter[str | None]:
    return Counter(sandbox.metadata.get(TEAM_KEY) for sandbox in sandboxes if sandbox.state not in ("paused", "gone"))


def enforce(settings: QuotaSettings, proposal: Proposal) -> None:
    if not settings.limits:
        return
    team = proposal.metadata.get(TEAM_KEY)
    if team is None or team not in settings.limits:
        teams = ", ".join(sorted(settings.limits))
        raise DeniedError("the sandbox belongs to no known team", hint=f"set its metadata {TEAM_KEY} to one of {teams}")
    if count_by_team(proposal.others)[team] >= (limit := settings.limits[team]):
        raise CapacityError(f"team {team} is at its limit of {limit}", hint="pause or kill one of its sandboxes")
