"""The client connections of one process. Each has one task."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from agentenv_host.plugin.proxy import IDLE_CONNECTION_S
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.pools import Pools
from agentenv_plugins.proxy.protocol import Handover

log = logging.getLogger(__name__)

SWEEP_S = 30


class Clients:
    def __init__(
        self, serve: Callable[[Client], Awaitable[None]], pools: Pools, on_closed: Callable[[], None] = lambda: None
    ) -> None:
        """`on_closed` is called once for each connection that is not handed over."""
        self._serve = serve
        self._pools = pools
        self._on_closed = on_closed
        self._connected: set[Client] = set()
        self._arriving: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._connected) + len(self._arriving)

    def new(self) -> Client:
        return Client(self._admit)

    def take_over(self, handover: Handover, connection: socket.socket | None) -> None:
        """Serves a connection that another process has begun to read."""
        if connection and not self._is_closed:
            self._arriving.add(task := asyncio.create_task(self._attach(handover, connection)))
            task.add_done_callback(self._arriving.remove)
            return
        if connection:
            connection.close()
        self._on_closed()

    def close_idle(self) -> None:
        for client in self._connected:
            client.close_if_idle()

    def shut_down(self) -> None:
        """Closes each connection after its request in flight, or now if it has none."""
        for client in self._connected:
            client.is_shutting_down = True
        self.close_idle()

    async def all_gone(self) -> None:
        while self:
            await asyncio.wait([*self._arriving, *(client.task for client in self._connected)])

    async def reset(self) -> None:
        """Ends all connections, and takes over no more."""
        self._is_closed = True
        if self._arriving:
            await asyncio.wait(self._arriving)
        while self._connected:
            for client in self._connected:
                client.reset()
            await asyncio.wait([client.task for client in self._connected])

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Closes the connections that have been idle for too long, both clients' and the pools'."""
        task = asyncio.create_task(self._sweep_forever())
        try:
            yield
        finally:
            task.cancel()

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            self._pools.sweep()
            for client in self._connected:
                if client.has_idled(IDLE_CONNECTION_S):
                    client.transport.abort()

    async def _attach(self, handover: Handover, connection: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: Client(self._admit, handover), connection)

    def _admit(self, client: Client) -> asyncio.Task[None]:
        self._connected.add(client)
        task = asyncio.create_task(self._serve_until_closed(client))
        task.add_done_callback(lambda _: self._forget(client))
        return task

    def _forget(self, client: Client) -> None:
        self._connected.remove(client)
        if not client.is_detached:
            self._on_closed()

    async def _serve_until_closed(self, client: Client) -> None:
        try:
            await self._serve(client)
        except Exception:
            log.exception("a request could not be relayed")
            client.reset()
        client.idle_since = time.monotonic()
        client.transport.close()
        await asyncio.Future()  # until the connection closes and cancels us: the last reply may still be unsent
