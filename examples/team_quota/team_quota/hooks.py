"""The plugin's entry point."""

from collections.abc import Callable, Sequence

from aiohttp import web

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.network import Networking
from agentenv_host.plugin.sandboxes import Proposal, Summary
from team_quota.offline import OfflineNetworking
from team_quota.quota import QuotaSettings, count_by_team, enforce

AGENTENV_API = 1


@hookimpl
def agentenv_settings() -> type[Settings]:
    return QuotaSettings


@hookimpl
def agentenv_review(host: Host, proposal: Proposal) -> None:
    enforce(host.settings(QuotaSettings), proposal)


@hookimpl
def agentenv_routes(host: Host, sandboxes: Callable[[], Sequence[Summary]]) -> Sequence[web.RouteDef]:
    async def usage(request: web.Request) -> web.Response:
        used, limits = count_by_team(sandboxes()), host.settings(QuotaSettings).limits
        return web.json_response([{"team": team, "used": used[team], "limit": limits[team]} for team in sorted(limits)])

    return [web.get("/usage", usage)]


@hookimpl
def agentenv_network(host: Host) -> Sequence[Networking]:
    return [OfflineNetworking(host)]
