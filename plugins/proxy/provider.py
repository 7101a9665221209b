"""The proxy provider, which wires the agent's side together."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress

from agentenv_host.plugin.host import Host
from agentenv_host.plugin.network_extension import NetworkExtension
from agentenv_host.plugin.proxy import ProtocolFactory, Proxy, Router
from agentenv_plugins.proxy.agent_relay import AgentRelay
from agentenv_plugins.proxy.clients import Clients
from agentenv_plugins.proxy.pools import Pools
from agentenv_plugins.proxy.port_fields import PortFields
from agentenv_plugins.proxy.settings import ProxySettings
from agentenv_plugins.proxy.workers import Workers

LINGER_AT_EXIT_S = 2
"""How long an agent that stops waits for the requests in flight. After that only those in workers go on."""


class HttpProxy(Proxy):
    name = "http"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._workers: Workers | None = None
        self._exit_at = 0.0

    def network_extensions(self) -> Sequence[NetworkExtension]:
        return [PortFields()]

    @asynccontextmanager
    async def serving(self, router: Router, api: ProtocolFactory) -> AsyncIterator[ProtocolFactory]:
        pools = Pools()
        clients = Clients(lambda client: AgentRelay(client, router, api, pools, workers).run(), pools)
        workers = self._workers = Workers(self._host, self._host.settings(ProxySettings).workers, router, clients)
        with closing(pools), clients.sweeping():
            try:
                await workers.adopt()
                yield clients.new
            finally:
                self._exit_at = asyncio.get_running_loop().time() + LINGER_AT_EXIT_S
                workers.retire()
                clients.shut_down()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._exit_at):
                        await clients.all_gone()
                await clients.reset()

    async def stop(self) -> None:
        """Only now, so that the workers have heard of the VMs that the agent's last operations stopped."""
        if self._workers:
            await self._workers.leave(self._exit_at)
