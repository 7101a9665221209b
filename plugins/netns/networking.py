"""Each namespace holds one tap and no other link, so a guest can reach nothing but the agent's sockets.

The agent opens those inside the namespace. The host needs no address or route for a sandbox, and a
connection cannot reach a later guest of the same slot.
"""

import asyncio
import fcntl
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

from pyroute2 import AsyncIPRoute, NetlinkError

from agentenv_host.plugin import network
from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.provider import Check
from agentenv_plugins.netns import namespace

TUN = Path("/dev/net/tun")
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_NUD_PERMANENT = 0x80


class NamespaceNetworking(network.Networking):
    name = "netns"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def checks(self) -> Sequence[Check]:
        return [Check(f"tap devices ({TUN})", TUN.exists(), "modprobe tun")]

    async def start(self) -> None:
        self._folder.mkdir(exist_ok=True)

    async def attach(self, slot: int, uid: int) -> Path:
        with host_failure("make the sandbox's network"):
            await asyncio.to_thread(_build, self._path(slot), uid)
        return self._path(slot)

    def open_socket(self, slot: int) -> socket.socket:
        with namespace.entered(self._path(slot)):
            connection = socket.socket()
        # Closing resets. A farewell to a stopped VM would be sent again for minutes, and keep the namespace alive.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return connection

    async def release(self, slot: int) -> None:
        await asyncio.to_thread(namespace.remove, self._path(slot))

    def _path(self, slot: int) -> Path:
        return self._folder / str(slot)


def _build(path: Path, uid: int) -> None:
    with namespace.created(path):
        # The guest has no IPv6 address, and solicitations would wake it for nothing.
        ipv6_switch = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")
        if ipv6_switch.exists():
            ipv6_switch.write_text("1")
        with TUN.open("r+b", buffering=0) as tun:
            request = struct.pack("16sH22x", network.TAP.encode(), _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR)
            fcntl.ioctl(tun, _TUNSETIFF, request)
            fcntl.ioctl(tun, _TUNSETOWNER, uid)
            fcntl.ioctl(tun, _TUNSETPERSIST, 1)
        try:
            asyncio.run(_configure_tap(socket.if_nametoindex(network.TAP)))
        except NetlinkError as error:
            raise HostError(f"cannot configure the sandbox's tap: {error}") from error


async def _configure_tap(index: int) -> None:
    """Both MAC addresses are fixed, so a restored guest's ARP cache is right and ours needs no round trip."""
    async with AsyncIPRoute(groups=0) as netlink:
        await netlink.link("set", index=index, address=network.GATEWAY_MAC, state="up")
        await netlink.addr("add", index=index, address=network.GATEWAY_ADDRESS, prefixlen=network.PREFIX_LENGTH)
        await netlink.neigh(
            "add", ifindex=index, dst=network.GUEST_ADDRESS, lladdr=network.GUEST_MAC, state=_NUD_PERMANENT
        )
