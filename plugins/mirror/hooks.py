"""The plugin's entry point. It is not the package itself, so that the block server imports none of the agent."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict

from aiohttp import web

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.nodes import Nodes
from agentenv_plugins.mirror.files import Files
from agentenv_plugins.mirror.membership import Membership
from agentenv_plugins.mirror.settings import MirrorSettings

AGENTENV_API = 2


@hookimpl
def agentenv_settings() -> type[Settings]:
    return MirrorSettings


@hookimpl
def agentenv_tasks(host: Host, nodes: Nodes | None) -> Sequence[Callable[[], Awaitable[float]]]:
    if nodes and host.settings(MirrorSettings).enabled:
        return [Membership(host, nodes).exchange_addresses]
    Files(host.runtime).remove_setup()  # the block server may have outlived an agent with other settings
    return []


@hookimpl
def agentenv_routes(host: Host) -> Sequence[web.RouteDef]:
    async def status(request: web.Request) -> web.Response:
        return web.json_response(asdict(Files(host.runtime).read_status()))

    return [web.get("/status", status)]
