"""The two ends that a network provider joins: a guest on its tap, and servers in the world outside.

Both are the kernel's own TCP, in namespaces. Every server sends its name, and then echoes.
"""

import asyncio
import fcntl
import os
import socket
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from agentenv_host.plugin import network
from agentenv_host.testing.namespaces import Namespace

PORT = 8080
FIRST, SECOND = "203.0.113.10", "203.0.113.20"
_ROUTER = "203.0.113.1"
_TUNSETIFF = 0x400454CA
_IFF_TAP, _IFF_NO_PI = 0x2, 0x1000
_MAX_FRAME_BYTES = 1 << 16


class Connection:
    def __init__(self, unconnected: socket.socket, address: str) -> None:
        self._socket = unconnected
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._address = address

    async def greeting(self) -> str | None:
        """The server's name, or None if the connection is refused. One that is dropped never returns."""
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            await loop.sock_connect(self._socket, (self._address, PORT))
            return (await loop.sock_recv(self._socket, 100)).decode()
        return None

    async def echoes(self) -> bool:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            await loop.sock_sendall(self._socket, b"?")
            return await loop.sock_recv(self._socket, 1) == b"?"
        return False

    def close(self) -> None:
        self._socket.close()


@asynccontextmanager
async def plugged_in(slot_namespace: Path, uid: int, name: str) -> AsyncIterator[Namespace]:
    """Does a VMM's part: opens the slot's tap as `uid`, and carries frames between that and the guest's card."""
    async with AsyncExitStack() as undo:
        slot = undo.enter_context(closing(Namespace(slot_namespace)))
        guest = undo.enter_context(closing(Namespace.create()))
        assert network.GATEWAY_MAC in slot.ip(f"link show {network.TAP}"), "restored guests remember this address"
        outer, inner = undo.enter_context(_tap(slot, network.TAP, uid)), undo.enter_context(_tap(guest, "eth0", 0))
        for source, target in ((outer, inner), (inner, outer)):
            asyncio.get_running_loop().add_reader(source, _carry, source, target)
            undo.callback(asyncio.get_running_loop().remove_reader, source)
        guest.ip(
            f"link set eth0 address {network.GUEST_MAC} up",
            f"address add {network.GUEST_ADDRESS}/{network.PREFIX_LENGTH} dev eth0",
            f"route add default via {network.GATEWAY_ADDRESS}",
        )
        await undo.enter_async_context(_serving(guest, network.GUEST_ADDRESS, name))
        yield guest


@asynccontextmanager
async def world_around(host: Namespace) -> AsyncIterator[None]:
    """FIRST and SECOND, at the far end of the host's default route. Their names are their addresses."""
    with closing(Namespace.create()) as world:
        link = "link add world type veth peer name eth0 netns {peer}"
        host.ip(link, f"address add {_ROUTER}/24 dev world", "link set world up", peer=world)
        world.ip(f"address add {FIRST}/24 dev eth0", f"address add {SECOND}/24 dev eth0", "link set eth0 up")
        world.ip(f"route add default via {_ROUTER}")
        host.ip(f"route add default via {FIRST}")
        async with _serving(world, FIRST, FIRST), _serving(world, SECOND, SECOND):
            yield


@contextmanager
def _tap(namespace: Namespace, name: str, uid: int) -> Iterator[int]:
    with namespace.entered():
        fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        os.seteuid(uid)  # which also gives up root's capabilities
        try:
            fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
        except PermissionError:
            raise AssertionError(f"the user {uid} may not open {name}") from None
        finally:
            os.seteuid(0)
        yield fd
    finally:
        os.close(fd)


def _carry(source: int, target: int) -> None:
    with suppress(OSError):  # a link that is down loses frames
        os.write(target, os.read(source, _MAX_FRAME_BYTES))


class _Echo(asyncio.Protocol):
    def __init__(self, name: str, accepted: list[asyncio.Transport]) -> None:
        self._name = name
        self._accepted = accepted

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._accepted.append(transport)
        transport.write(self._name.encode())

    def data_received(self, data: bytes) -> None:
        self._transport.write(data)


@asynccontextmanager
async def _serving(namespace: Namespace, address: str, name: str) -> AsyncIterator[None]:
    accepted: list[asyncio.Transport] = []
    with namespace.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        listener.bind((address, PORT))
        with closing(await asyncio.get_running_loop().create_server(lambda: _Echo(name, accepted), sock=listener)):
            try:
                yield
            finally:
                for transport in accepted:
                    transport.abort()
