"""Refuses what would take a team past its quota. A team without one costs nothing."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import asdict

from agentenv_host.plugin.access import Usage, Use
from agentenv_host.plugin.errors import CapacityError
from agentenv_host.plugin.host import Host
from agentenv_plugins.teams.ledger import Amounts, Ledger
from agentenv_plugins.teams.settings import TeamSettings

STORED = "stored_bytes"
STORED_FRESH_S = 10
"""For how long a measurement serves where none is needed just then."""


class Quotas:
    def __init__(self, host: Host, usage: Usage, ledger: Ledger) -> None:
        self._host = host
        self._usage = usage
        self._ledger = ledger
        self._stored: dict[str, tuple[float, int]] = {}
        """When each team's bytes were measured, and how many there were."""
        self._recorded: dict[str, Amounts] = {}
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def limits_of(self, team: str) -> dict[str, int]:
        return self._host.settings(TeamSettings).limits_of(team)

    async def check_start(self, team: str, added: Use, *, is_new: bool) -> None:
        """A new sandbox needs room to store too, since its timeout may pause it and that is never refused."""
        if limits := self.limits_of(team):
            is_full = STORED in limits and self._stored.get(team, (0, 0))[1] >= limits[STORED]
            growing = [name for name, amount in asdict(added).items() if amount] + ([STORED] if is_new else [])
            await self._record(team, added, growing, 0 if is_full else STORED_FRESH_S)

    async def check_storage(self, team: str) -> None:
        if STORED in self.limits_of(team):
            await self._record(team, Use(), [STORED], 0)

    def check_build(self, team: str, vm: Use) -> None:
        """Against the whole quota. A build that waited for its team's sandboxes would keep other teams' waiting."""
        for name, limit in self.limits_of(team).items():
            if (needed := asdict(vm).get(name, 0)) > limit:
                message = f"the team {team} may not build in a VM that needs {needed}: its quota {name} is {limit}"
                raise CapacityError(message, hint="give the build a smaller size")

    async def share_changes(self, teams: Iterable[str]) -> None:
        """Tells the other nodes what has been freed here."""
        running = self._usage.running()
        for team in filter(self.limits_of, {*teams, *running, *self._recorded}):
            own = asdict(running.get(team, Use())) | await self._stored_share(team, STORED_FRESH_S)
            if own != self._recorded.get(team):
                await self._record(team, Use(), [], STORED_FRESH_S)

    async def stored_bytes(self, team: str, max_age_s: float) -> int:
        if team not in self._stored or time.monotonic() - self._stored[team][0] >= max_age_s:
            self._stored[team] = time.monotonic(), await self._usage.stored_bytes(team)
        return self._stored[team][1]

    async def _stored_share(self, team: str, max_age_s: float) -> dict[str, int]:
        return {STORED: await self.stored_bytes(team, max_age_s)} if STORED in self.limits_of(team) else {}

    async def _record(self, team: str, added: Use, growing: Collection[str], max_age_s: float) -> None:
        def check(total: Amounts) -> None:
            for name, limit in self.limits_of(team).items():
                if name in growing and total.get(name, 0) + (name == STORED) > limit:
                    raise _refusal(team, name, limit, total.get(name, 0), asdict(added).get(name, 0))

        async with self._turns[team]:
            stored = await self._stored_share(team, max_age_s)
            own = asdict(self._usage.running().get(team, Use()) + added) | stored
            self._recorded[team] = {}  # a write that fails may have been made
            await self._ledger.record(team, own, check)
            self._recorded[team] = own


def _refusal(team: str, name: str, limit: int, total: int, added: int) -> CapacityError:
    quota = f"its quota {name} is {limit}, and it uses {total - added}"
    if name == STORED:
        hint = "delete snapshots, templates or paused sandboxes"
        return CapacityError(f"the team {team} may store no more: {quota}", hint=hint)
    # Harbor waits when it reads the first words.
    message = f"the team {team} has the maximum number of concurrent sandboxes: {quota} and needs {added} more"
    return CapacityError(message, hint="kill or pause some, or wait for them to end")
