"""GET /teams, and the same figures as metrics."""

import asyncio
from collections.abc import Collection
from dataclasses import asdict, dataclass

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from pydantic import BaseModel

from agentenv_host.plugin.access import Usage, Use
from agentenv_host.plugin.callers import DEFAULT_TEAM, Access
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Call, Reply, operation
from agentenv_plugins.teams.key_store import KeyStore
from agentenv_plugins.teams.quotas import STORED, Quotas
from agentenv_plugins.teams.settings import TeamSettings

SCRAPED_STORED_FRESH_S = 60


class TeamQuery(BaseModel):
    local: bool = False
    """Only what is on the node that answers."""


class Team(Reply):
    team_id: str
    name: str
    api_key: str
    """Empty. E2B's clients require the field, and we keep no key."""
    is_default: bool
    use: dict[str, int]
    quota: dict[str, int]
    """Both by the names that [teams.quotas] has. `use` also has `waiting`."""


@dataclass(frozen=True)
class TeamRoutes:
    _host: Host
    _usage: Usage
    _keys: KeyStore
    _quotas: Quotas
    _nodes: Nodes | None

    def known_teams(self) -> set[str]:
        with_keys = (key.team for key in self._keys.keys.values())
        return {DEFAULT_TEAM, *with_keys, *self._host.settings(TeamSettings).quotas, *self._usage.running()}

    @operation("GET", "/teams", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: TeamQuery) -> list[Team]:
        """Describe the caller's team, or for the administrator all, with what each uses and may use."""
        own = call.caller.team
        use = await self._use_of({own, *self.known_teams()} if call.caller.is_admin else {own}, 0)
        if (nodes := self._nodes) and not query.local:
            others = [each for each in nodes.ids() if each != nodes.me and not nodes.is_lost(each)]
            for theirs in await asyncio.gather(*(nodes.call(each, "GET", "/teams?local=true") for each in others)):
                for team in theirs:
                    so_far = use.get(team["name"], {})
                    use[team["name"]] = {name: so_far.get(name, 0) + amount for name, amount in team["use"].items()}
        limits_of = self._quotas.limits_of
        return [
            Team(team_id=team, name=team, api_key="", is_default=team == own, use=amounts, quota=limits_of(team))
            for team, amounts in sorted(use.items())
        ]

    async def metrics(self) -> bytes:
        """A host whose only team is the default one has none."""
        if (teams := self.known_teams()) == {DEFAULT_TEAM}:
            return b""
        registry, labels = CollectorRegistry(), ["team", "resource"]
        used = Gauge("agentenv_team_use", "What a team uses on this node.", labels, registry=registry)
        allowed = Gauge("agentenv_team_quota", "What it may use on all nodes.", labels, registry=registry)
        for team, amounts in (await self._use_of(teams, SCRAPED_STORED_FRESH_S)).items():
            for gauge, values in ((used, amounts), (allowed, self._quotas.limits_of(team))):
                for name, value in values.items():
                    gauge.labels(team, name).set(value)
        return generate_latest(registry)

    async def _use_of(self, teams: Collection[str], max_age_s: float) -> dict[str, dict[str, int]]:
        running, waiting = self._usage.running(), self._usage.waiting()
        return {
            team: asdict(running.get(team, Use()))
            | {"waiting": waiting.get(team, 0), STORED: await self._quotas.stored_bytes(team, max_age_s)}
            for team in teams
        }
