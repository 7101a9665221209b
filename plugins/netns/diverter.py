"""Accepts the connections that a sandbox's firewall diverts, and hands each to the process that is to serve it."""

import asyncio
import logging
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ipaddress import IPv4Address
from pathlib import Path

from agentenv_host.plugin.local_addresses import is_local
from agentenv_host.plugin.network import GATEWAY_ADDRESS, Diversion, Diverted
from agentenv_host.plugin.sockets import reset_on_close, until_readable, until_writable
from agentenv_plugins.netns import namespace
from agentenv_plugins.netns.protocol import DIVERTED_PORT

log = logging.getLogger(__name__)

BACKLOG = 1024
MAX_NAMES = 16
RETRY_S = 0.1
_SO_ORIGINAL_DST = 80
_SOCKADDR_IN = struct.Struct("!2xH4s8x")


class _Receiver:
    """One connection to it, on which all sandboxes take turns."""

    def __init__(self) -> None:
        self._link: socket.socket | None = None
        self._turn = asyncio.Lock()

    async def send(self, path: Path, message: bytes, sockets: Sequence[socket.socket]) -> None:
        async with self._turn:
            try:
                await self._send(path, message, sockets)
            except ConnectionError:  # it may have been restarted
                await self._send(path, message, sockets)

    async def _send(self, path: Path, message: bytes, sockets: Sequence[socket.socket]) -> None:
        with ExitStack() as undo:
            link, self._link = self._link, None
            if link:
                undo.enter_context(link)
            else:
                link = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK))
                link.connect(str(path))
            while True:
                try:
                    socket.send_fds(link, [message], [each.fileno() for each in sockets])
                    break
                except BlockingIOError:
                    await until_writable(link)
            undo.pop_all()
            self._link = link


_receivers = defaultdict[Path, _Receiver](_Receiver)


class Diverter:
    """It listens in one namespace and serves one label, so nothing that a guest sends can change whose it is."""

    def __init__(self, path: Path, diversion: Diversion, names_of: Callable[[IPv4Address], Sequence[str]]) -> None:
        self.diversion = diversion
        self._namespace = path
        self._names_of = names_of
        with namespace.entered(path):
            self._listener = socket.create_server((GATEWAY_ADDRESS, DIVERTED_PORT), backlog=BACKLOG)
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept_forever())

    async def close(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()

    async def _accept_forever(self) -> None:
        while True:
            await until_readable(self._listener)
            try:
                with self._listener.accept()[0] as connection:
                    await self._hand_over(connection)
            except (BlockingIOError, ConnectionError, FileNotFoundError):
                pass  # the guest has given up, or the receiver is down and the guest gets a reset
            except OSError as error:
                log.error("cannot divert a connection of %s: %s", self.diversion.label, error)
                await asyncio.sleep(RETRY_S)

    async def _hand_over(self, connection: socket.socket) -> None:
        reset_on_close(connection)  # so that it cannot outlive the VM and keep its namespace alive
        port, packed = _SOCKADDR_IN.unpack(connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, _SOCKADDR_IN.size))
        address, diversion, sockets = IPv4Address(packed), self.diversion, [connection]
        with ExitStack() as stack:
            if not (names := tuple(each.name for each in diversion.endpoints if each.address == address)):
                # An endpoint that has just gone; or the host, whose firewall would not see what goes through a proxy.
                if address.is_link_local or is_local(address):
                    return
                names = tuple(self._names_of(address)[:MAX_NAMES])
                with namespace.entered(self._namespace):
                    sockets.append(outward := stack.enter_context(socket.socket()))
                reset_on_close(outward)
            message = Diverted(label=diversion.label, address=address, port=port, names=names).model_dump_json()
            await _receivers[diversion.receiver].send(diversion.receiver, message.encode(), sockets)
