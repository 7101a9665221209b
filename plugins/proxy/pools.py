"""Pools of keep-alive connections to guests' ports, to other nodes and to the API."""

import asyncio
import errno
import functools
import json
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import GuestError, UnavailableError
from agentenv_host.plugin.proxy import Peer, ProtocolFactory
from agentenv_plugins.proxy import pipe
from agentenv_plugins.proxy.connection import Client, Upstream
from agentenv_plugins.proxy.message import StreamError
from agentenv_plugins.proxy.ports import Ports
from agentenv_plugins.proxy.readiness import writable

IDLE_UPSTREAM_S = 300
TLS_HANDSHAKE_S = 300
"""A busy guest may be slow to accept, and the same wait for a plain port has no limit at all."""

_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)

Dial = Callable[[int], Awaitable[socket.socket]]
"""Gives a socket that has begun to connect to that port of one guest."""


class Pool(ABC):
    def __init__(self, upstream_name: str) -> None:
        self.upstream_name = upstream_name
        self.users: set[asyncio.Task[None]] = set()
        """The tasks that have a request in flight through this pool."""
        self.end_reason: str | None = None
        """The error message for clients, once the VM or node is gone."""
        self.idle: list[Upstream] = []

    @abstractmethod
    async def connect(self) -> Upstream: ...

    def take(self) -> Upstream | None:
        while self.idle:
            if (upstream := self.idle.pop()).is_reusable():
                return upstream
            upstream.transport.abort()
        return None

    def keep(self, upstream: Upstream) -> None:
        upstream.idle_since = time.monotonic()
        self.idle.append(upstream)

    def sweep(self) -> None:
        for upstream in self.idle:
            if upstream.has_idled(IDLE_UPSTREAM_S) or not upstream.is_reusable():
                upstream.transport.abort()
        self.idle = [upstream for upstream in self.idle if upstream.is_reusable()]

    def close(self) -> None:
        while self.idle:
            self.idle.pop().transport.abort()

    def end(self, end_reason: str) -> None:
        """Closes the pool and cancels its users, which may be blocked on anything, even a client that does not read."""
        self.end_reason = end_reason
        self.close()
        for user in self.users:
            user.cancel()


def _raise_if_out_of_descriptors(error: OSError) -> None:
    if error.errno in _OUT_OF_DESCRIPTORS:
        raise UnavailableError(f"the agent cannot open another connection: {error.strerror}") from None


@functools.cache
def _tls_for_guests() -> ssl.SSLContext:
    """Certificates are not checked. The socket already leads to that guest and no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    return context


class GuestPool(Pool):
    def __init__(self, dial: Dial, port: int, ports: Ports) -> None:
        super().__init__(f"the sandbox's port {port}")
        self._dial = dial
        self._port = port
        self._ports = ports

    async def connect(self) -> Upstream:
        connection, loop = await self._reach_port(), asyncio.get_running_loop()
        if self._port not in self._ports.https:
            return (await loop.create_connection(Upstream, sock=connection))[1]
        try:
            _, upstream = await loop.create_connection(
                Upstream,
                sock=connection,
                ssl=_tls_for_guests(),
                server_hostname="",
                ssl_handshake_timeout=TLS_HANDSHAKE_S,
            )
        except OSError:
            raise GuestError(f"{self.upstream_name} is in httpsPorts, but did not complete a TLS handshake") from None
        return upstream

    async def _reach_port(self) -> socket.socket:
        try:
            return await self._connect_to(self._port)
        except OSError as error:
            _raise_if_out_of_descriptors(error)
        try:
            if self._ports.expose_localhost and (relay_port := await self._loopback_relay()):
                return await self._connect_to(relay_port)
        except OSError as error:
            _raise_if_out_of_descriptors(error)
        raise GuestError(f"the sandbox is running, but its port is not open: {self._port}")

    async def _connect_to(self, port: int) -> socket.socket:
        with ExitStack() as undo:
            connection = undo.enter_context(await self._dial(port))
            await writable(connection.fileno())
            connection.getpeername()  # raises unless it is connected
            undo.pop_all()
        return connection

    async def _loopback_relay(self) -> int | None:
        """The port on which envd relays to a service that listens on the guest's loopback alone."""
        body = json.dumps({"port": self._port})
        head = f"POST /loopback HTTP/1.1\r\nHost: envd\r\n{envd.CONTROL_HEADER}: 1\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        connection = await self._connect_to(envd.PORT)
        _, upstream = await asyncio.get_running_loop().create_connection(Upstream, sock=connection)
        with closing(upstream.transport):
            upstream.write(head.encode(), body.encode())
            if (reply := await upstream.next_message()).status != 200:
                return None
            while not reply.is_complete and sum(map(len, reply.unread)) < envd.MAX_CONTROL_REPLY_BYTES:
                await upstream.arrival()
        with suppress(ValueError, RecursionError):
            match json.loads(b"".join(reply.unread)[: envd.MAX_CONTROL_REPLY_BYTES]):
                case {"port": int(port)} if port != envd.PORT and 0 < port < 65536:
                    return port
        raise StreamError("envd named no port")


class PeerPool(Pool):
    def __init__(self, peer: Peer) -> None:
        super().__init__(f"the node at {peer.url}")
        self._connect = peer.connect

    async def connect(self) -> Upstream:
        try:
            await self._connect(upstream := Upstream())
        except OSError:
            raise UnavailableError(f"{self.upstream_name} is not answering") from None
        return upstream


class ApiPool(Pool):
    """In-memory connections to the API. Each client has its own pool."""

    def __init__(self, api: ProtocolFactory, client: Client) -> None:
        super().__init__("the API")
        self._api = api
        self._client = client

    async def connect(self) -> Upstream:
        pipe.join(upstream := Upstream(), self._api(), self._client.transport)
        return upstream


class Pools:
    """The pools that clients share, keyed by the `ended` future of their VM or node, so that none outlives it."""

    def __init__(self) -> None:
        self._by_end: dict[asyncio.Future[str], dict[int | str, Pool]] = {}

    def of_guest(self, ended: asyncio.Future[str], port: int, dial: Dial, ports: Ports) -> Pool:
        pools = self._until(ended)
        return pools.get(port) or pools.setdefault(port, GuestPool(dial, port, ports))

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
