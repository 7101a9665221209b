"""Relays that let the host reach servers which listen on the guest's loopback alone."""

import asyncio
import logging
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from .errors import Code, RequestError
from .http_server import RESET_ON_CLOSE
from .listeners import loopback_address

MAX_RELAYS = 64
MAX_CONNECTIONS = 512
BLOCK_BYTES = 64 * 1024

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Relay:
    listener: socket.socket
    address: str  # Where the server was last found.


class Loopback:
    def __init__(self, host_address: str) -> None:
        self._host_address = host_address
        self._relays: dict[int, Relay] = {}  # By the server's port, least recently used first.
        self._connections: set[asyncio.Task[None]] = set()

    def expose(self, port: int, own_address: str) -> int:
        """The port at `own_address` that leads to `port` on loopback."""
        address = loopback_address(port)
        if address is None:
            self._close(port)
            raise RequestError(Code.NOT_FOUND, f"nothing listens on loopback at port {port}")
        relay = self._relays.pop(port, None) or Relay(self._listen(port, own_address), address)
        relay.address = address
        self._relays[port] = relay
        if len(self._relays) > MAX_RELAYS:
            self._close(next(iter(self._relays)))
        return int(relay.listener.getsockname()[1])

    def reset_connections(self) -> None:
        for connection in self._connections:
            connection.cancel()

    def _listen(self, port: int, own_address: str) -> socket.socket:
        with ExitStack() as rejected:
            # The kernel may offer a server's own port, as it is free at this address. Taking it would keep
            # that server from moving to all addresses.
            while True:
                listener = socket.create_server((own_address, 0), backlog=MAX_CONNECTIONS)
                if listener.getsockname()[1] not in (port, *self._relays):
                    break
                rejected.enter_context(listener)
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept, port)
        return listener

    def _close(self, port: int) -> None:
        """Connections that the relay has accepted carry on."""
        if relay := self._relays.pop(port, None):
            asyncio.get_running_loop().remove_reader(relay.listener)
            relay.listener.close()

    def _accept(self, port: int) -> None:
        relay = self._relays[port]
        try:
            client, (peer_address, _) = relay.listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("closing the relay to port %d: %s", port, error)
            self._close(port)
            return
        _prepare(client)
        if peer_address != self._host_address or len(self._connections) >= MAX_CONNECTIONS:
            client.close()
            return
        self._relays[port] = self._relays.pop(port)
        connection = asyncio.create_task(self._carry(client, relay, port))
        self._connections.add(connection)
        connection.add_done_callback(partial(self._on_done, client))

    def _on_done(self, client: socket.socket, connection: asyncio.Task[None]) -> None:
        self._connections.remove(connection)
        client.close()

    async def _carry(self, client: socket.socket, relay: Relay, port: int) -> None:
        try:
            with await self._reach(relay, port) as server:
                async with asyncio.TaskGroup() as directions:
                    directions.create_task(_copy(client, server))
                    directions.create_task(_copy(server, client))
                for end in (client, server):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(len(RESET_ON_CLOSE)))
        except* OSError:
            pass  # Both peers learn of it by a reset.

    async def _reach(self, relay: Relay, port: int) -> socket.socket:
        with suppress(ConnectionRefusedError):
            return await _dial(relay.address, port)
        if (address := loopback_address(port)) is None:
            self._close(port)
            raise ConnectionRefusedError
        relay.address = address
        return await _dial(address, port)


async def _dial(address: str, port: int) -> socket.socket:
    with ExitStack() as undo:
        server = undo.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        _prepare(server)
        await asyncio.get_running_loop().sock_connect(server, (address, port))
        undo.pop_all()
        return server


def _prepare(end: socket.socket) -> None:
    end.setblocking(False)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Until both directions have ended well, so that a broken stream cannot pass for a whole one.
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, BLOCK_BYTES):
        await loop.sock_sendall(sink, data)
        # Neither call yields while its socket is ready.
        await asyncio.sleep(0)
    sink.shutdown(socket.SHUT_WR)
