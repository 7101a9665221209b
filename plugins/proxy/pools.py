"""Connections to guests' ports, to other nodes and to the API, kept for the next request."""

import asyncio
import errno
import json
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, closing, suppress

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import GuestError, UnavailableError
from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.proxy import Peer, ProtocolFactory, Route
from agentenv_plugins.proxy import pipe
from agentenv_plugins.proxy.message import WireError
from agentenv_plugins.proxy.wire import Client, Link

IDLE_LINK_S = 300

_OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE)


class Pool(ABC):
    def __init__(self, far_end: str) -> None:
        self.far_end = far_end
        self.users: set[asyncio.Task[None]] = set()
        """The tasks that are in an exchange with the far end."""
        self.farewell: str | None = None
        """For the clients, once the far end is gone."""
        self.idle: list[Link] = []

    @abstractmethod
    async def connect(self) -> Link: ...

    def take(self) -> Link | None:
        while self.idle:
            if (link := self.idle.pop()).is_quiet():
                return link
            link.transport.abort()
        return None

    def keep(self, link: Link) -> None:
        link.idle_since = time.monotonic()
        self.idle.append(link)

    def sweep(self) -> None:
        for link in self.idle:
            if link.has_idled(IDLE_LINK_S) or not link.is_quiet():
                link.transport.abort()
        self.idle = [link for link in self.idle if link.is_quiet()]

    def close(self) -> None:
        while self.idle:
            self.idle.pop().transport.abort()

    def end(self, farewell: str) -> None:
        """Its users may be waiting for anything, such as a client that does not read, so they are cancelled."""
        self.farewell = farewell
        self.close()
        for user in self.users:
            user.cancel()


class GuestPool(Pool):
    def __init__(self, route: Route, port: int) -> None:
        super().__init__(f"the sandbox's port {port}")
        self._route = route
        self._port = port

    async def connect(self) -> Link:
        with suppress(OSError):
            return await self._connect_to(self._port)
        try:
            if relay_port := await self._loopback_relay():
                return await self._connect_to(relay_port)
        except OSError as error:
            if error.errno in _OUR_OWN_LIMITS:
                raise UnavailableError(f"the agent cannot open another connection: {error.strerror}") from None
        raise GuestError(f"the sandbox is running, but its port is not open: {self._port}")

    async def _connect_to(self, port: int) -> Link:
        loop = asyncio.get_running_loop()
        with ExitStack() as undo:
            connection = undo.enter_context(self._route.open_socket())
            connection.setblocking(False)
            await loop.sock_connect(connection, (GUEST_ADDRESS, port))
            undo.pop_all()
        return (await loop.create_connection(Link, sock=connection))[1]

    async def _loopback_relay(self) -> int | None:
        """The port on which envd relays to a service that listens on the guest's loopback alone."""
        order = json.dumps({"port": self._port})
        head = f"POST /loopback HTTP/1.1\r\nHost: {GUEST_ADDRESS}\r\n{envd.CONTROL_HEADER}: 1\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(order)}\r\n\r\n"
        link = await self._connect_to(envd.PORT)
        with closing(link.transport):
            link.write(head.encode(), order.encode())
            if (reply := await link.next_message()).status != 200:
                return None
            while not reply.whole and sum(map(len, reply.unread)) < envd.MAX_CONTROL_REPLY_BYTES:
                await link.arrival()
        with suppress(ValueError, RecursionError):
            match json.loads(b"".join(reply.unread)[: envd.MAX_CONTROL_REPLY_BYTES]):
                case {"port": int(port)} if port != envd.PORT and 0 < port < 65536:
                    return port
        raise WireError("envd named no port")


class PeerPool(Pool):
    def __init__(self, peer: Peer) -> None:
        super().__init__(f"the node at {peer.url}")
        self._connect = peer.connect

    async def connect(self) -> Link:
        try:
            await self._connect(link := Link())
        except OSError:
            raise UnavailableError(f"{self.far_end} is not answering") from None
        return link


class ApiPool(Pool):
    """One client's own."""

    def __init__(self, api: ProtocolFactory, client: Client) -> None:
        super().__init__("the API")
        self._api = api
        self._client = client

    async def connect(self) -> Link:
        pipe.join(link := Link(), self._api(), self._client.transport)
        return link


class Pools:
    """Those that clients share. They are filed under the end of their VM or node, so none can outlast it."""

    def __init__(self) -> None:
        self._by_end: dict[asyncio.Future[str], dict[int | str, Pool]] = {}

    def of_guest(self, route: Route, port: int) -> Pool:
        pools = self._until(route.ended)
        return pools.get(port) or pools.setdefault(port, GuestPool(route, port))

    def of_peer(self, peer: Peer) -> Pool:
        pools = self._until(peer.ended)
        return pools.get(peer.url) or pools.setdefault(peer.url, PeerPool(peer))

    def sweep(self) -> None:
        for pools in self._by_end.values():
            for key, pool in list(pools.items()):
                pool.sweep()
                if not (pool.idle or pool.users):
                    del pools[key]

    def close(self) -> None:
        for pools in self._by_end.values():
            for pool in pools.values():
                pool.close()

    def _until(self, ended: asyncio.Future[str]) -> dict[int | str, Pool]:
        if ended not in self._by_end:
            self._by_end[ended] = {}
            ended.add_done_callback(self._end)
        return self._by_end[ended]

    def _end(self, ended: asyncio.Future[str]) -> None:
        for pool in self._by_end.pop(ended).values():
            pool.end(ended.result())
