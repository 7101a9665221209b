"""The proxy provider. It runs one task for each client connection."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from agentenv_host.plugin.proxy import IDLE_CONNECTION_S, ProtocolFactory, Proxy, Router
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.pools import Pools
from agentenv_plugins.proxy.relay import Relay

log = logging.getLogger(__name__)

SWEEP_S = 30
LINGER_AT_EXIT_S = 2


class HttpProxy(Proxy):
    name = "http"

    @asynccontextmanager
    async def serving(self, router: Router, api: ProtocolFactory) -> AsyncIterator[ProtocolFactory]:
        with closing(Pools()) as pools:
            clients = _Clients(router, api, pools)
            sweeping = asyncio.create_task(clients.sweep_forever())
            try:
                yield lambda: Client(clients.admit)
            finally:
                sweeping.cancel()
                await clients.shut_down()


class _Clients:
    def __init__(self, router: Router, api: ProtocolFactory, pools: Pools) -> None:
        self._router = router
        self._api = api
        self._pools = pools
        self._connected: set[Client] = set()

    def admit(self, client: Client) -> asyncio.Task[None]:
        self._connected.add(client)
        task = asyncio.create_task(self._serve(client))
        task.add_done_callback(lambda _: self._connected.remove(client))
        return task

    async def _serve(self, client: Client) -> None:
        try:
            await Relay(client, self._router, self._api, self._pools).run()
        except Exception:
            log.exception("a request could not be relayed")
            client.reset()
        client.idle_since = time.monotonic()
        client.transport.close()
        await asyncio.Future()  # until the connection closes and cancels us: the last reply may still be unsent

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            self._pools.sweep()
            for client in self._connected:
                if client.has_idled(IDLE_CONNECTION_S):
                    client.transport.abort()

    async def shut_down(self) -> None:
        """Graceful shutdown: requests in flight get LINGER_AT_EXIT_S to finish."""
        for client in self._connected:
            client.shut_down()
        if self._connected:
            await asyncio.wait([client.task for client in self._connected], timeout=LINGER_AT_EXIT_S)
        while self._connected:
            for client in self._connected:
                client.reset()
            await asyncio.wait([client.task for client in self._connected])
