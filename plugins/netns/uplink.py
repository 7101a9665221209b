"""The veth pair between a sandbox's namespace and the host. Every call blocks.

Neither end has an address, so the host gains none for its services to listen on. Both neighbours are
permanent, since the kernel's ARP cache is shared by all namespaces and holds only 1,024 others by default.
"""

import socket
from ipaddress import IPv4Address
from pathlib import Path

from pyroute2 import AsyncIPRoute

from agentenv_plugins.netns import namespace
from agentenv_plugins.netns.host_router import LINK_SETTINGS
from agentenv_plugins.netns.netlink import NUD_PERMANENT, configure, disable_ipv6
from agentenv_plugins.netns.protocol import UPLINK

_HOST_MAC, _SANDBOX_MAC = "02:61:65:00:01:01", "02:61:65:00:01:02"
_NEXT_HOP = "169.254.1.1"  # only a key to the neighbour table; no packet carries it
_RTNH_F_ONLINK = 4
_RT_SCOPE_LINK = 253


def exists(name: str) -> bool:
    return (LINK_SETTINGS / name).exists()


def build(name: str, namespace_path: Path, address: IPv4Address) -> None:
    async def on_the_host(netlink: AsyncIPRoute) -> None:
        with namespace_path.open("rb", buffering=0) as inside:
            peer = {"ifname": UPLINK, "address": _SANDBOX_MAC, "net_ns_fd": inside.fileno()}
            await netlink.link("add", ifname=name, kind="veth", address=_HOST_MAC, peer=peer, state="up")
        disable_ipv6(name)
        (LINK_SETTINGS / name / "forwarding").write_text("1")
        index = socket.if_nametoindex(name)
        await netlink.neigh("add", ifindex=index, dst=str(address), lladdr=_SANDBOX_MAC, state=NUD_PERMANENT)
        await netlink.route("add", dst=f"{address}/32", oif=index, scope=_RT_SCOPE_LINK)

    async def in_the_sandbox(netlink: AsyncIPRoute) -> None:
        index = socket.if_nametoindex(UPLINK)
        await netlink.link("set", index=index, state="up")
        await netlink.neigh("add", ifindex=index, dst=_NEXT_HOP, lladdr=_HOST_MAC, state=NUD_PERMANENT)
        await netlink.route("add", dst="0.0.0.0/0", gateway=_NEXT_HOP, oif=index, flags=_RTNH_F_ONLINK)
        (LINK_SETTINGS / "all/forwarding").write_text("1")

    configure(on_the_host)
    with namespace.entered(namespace_path):
        configure(in_the_sandbox)


def remove(name: str) -> None:
    """It would go with the namespace, but only some time later, and the next sandbox in the slot needs the name."""
    if exists(name):
        configure(lambda netlink: netlink.link("del", index=socket.if_nametoindex(name)))
