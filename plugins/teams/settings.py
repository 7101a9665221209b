"""The table [teams]."""

from typing import Annotated, Literal

from pydantic import Field

from agentenv_host.plugin.callers import DEFAULT_TEAM, TEAM_PATTERN
from agentenv_host.plugin.host import Settings

TeamName = Annotated[str, Field(pattern=f"^{TEAM_PATTERN}$")]
Quota = dict[Literal["sandboxes", "memory_mib", "vcpus", "stored_bytes"], Annotated[int, Field(ge=0)]]
"""What it leaves out has no limit."""


class TeamSettings(Settings):
    table = "teams"
    live = True
    quotas: dict[TeamName, Quota] = Field(default={})
    default_quota: Quota = Field(default={})
    """For what a team's own leaves out. The administrator's team has only its own."""

    def limits_of(self, team: str) -> dict[str, int]:
        usual = {} if team == DEFAULT_TEAM else self.default_quota
        return {name: limit for quota in (usual, self.quotas.get(team, {})) for name, limit in quota.items()}
