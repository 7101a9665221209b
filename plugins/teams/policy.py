"""The access policy, which wires the plugin's parts together."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web

from agentenv_host.plugin.access import AccessPolicy, Usage, Use
from agentenv_host.plugin.callers import ADMINISTRATOR, ANONYMOUS, Caller
from agentenv_host.plugin.errors import UnauthorizedError, UnavailableError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.periodic import repeat
from agentenv_plugins.teams import audit
from agentenv_plugins.teams.key_routes import KeyRoutes
from agentenv_plugins.teams.key_store import KeyStore
from agentenv_plugins.teams.ledger import ClusterLedger, Ledger
from agentenv_plugins.teams.quotas import Quotas
from agentenv_plugins.teams.team_routes import TeamRoutes

SYNC_INTERVAL_S = 1


class TeamPolicy(AccessPolicy):
    def __init__(self, host: Host, usage: Usage, nodes: Nodes | None) -> None:
        self._in_a_cluster = nodes is not None
        self._keys = KeyStore(host.home, nodes)
        self._quotas = Quotas(host, usage, ClusterLedger(nodes) if nodes else Ledger())
        self._teams = TeamRoutes(host, usage, self._keys, self._quotas, nodes)
        self._syncing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._keys.load()
        if self._in_a_cluster:
            self._syncing = asyncio.create_task(repeat("share the teams' keys and use with the cluster", self._sync))

    async def stop(self) -> None:
        if self._syncing:
            self._syncing.cancel()
            await asyncio.wait([self._syncing])

    def operations(self) -> Sequence[Operation]:
        return operations_of(KeyRoutes(self._keys), self._teams)

    async def authenticate(self, key: str, request: web.Request) -> Caller | None:
        if not (found := await self._keys.find(key)):
            return None
        if (status := found.status()) != "active":
            raise UnauthorizedError(f"the API key {found.id} is {status}", hint="ask the administrator for another")
        return Caller(found.team, name=f"{found.name} {found.id}".strip())

    def audit(self, caller: Caller, request: web.Request, response: web.StreamResponse | None) -> None:
        if self._keys.keys or caller not in (ADMINISTRATOR, ANONYMOUS):  # with one key, there is no question who
            audit.note(caller, request, response)

    async def check_start(self, team: str, added: Use, *, is_new: bool) -> None:
        await self._quotas.check_start(team, added, is_new=is_new)

    async def check_storage(self, team: str) -> None:
        await self._quotas.check_storage(team)

    async def check_build(self, team: str, vm: Use) -> None:
        self._quotas.check_build(team, vm)

    async def metrics(self) -> bytes:
        return await self._teams.metrics()

    async def _sync(self) -> float:
        with suppress(UnavailableError):  # which the cluster provider reports
            await self._keys.refresh()
            await self._quotas.share_changes(self._teams.known_teams())
        return SYNC_INTERVAL_S
