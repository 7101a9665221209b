"""The veth pair between a sandbox's namespace and the host. Every call blocks.

Neither end has an address, so the host gains none for its services to listen on. Both neighbours are
permanent, since the kernel's ARP cache is shared by all namespaces and holds only 1,024 others by default.
"""

import functools
import socket
from ipaddress import IPv4Address
from pathlib import Path

from agentenv_plugins.netns import namespace, netlink
from agentenv_plugins.netns.host_router import LINK_SETTINGS
from agentenv_plugins.netns.netlink import NUD_PERMANENT, disable_ipv6
from agentenv_plugins.netns.protocol import UPLINK

_HOST_MAC, _SANDBOX_MAC = "02:61:65:00:01:01", "02:61:65:00:01:02"
_NEXT_HOP = "169.254.1.1"  # only a key to the neighbour table; no packet carries it
_RTNH_F_ONLINK = 4
_RT_SCOPE_LINK = 253
_CACHED_REQUESTS = 4096


def exists(name: str) -> bool:
    return (LINK_SETTINGS / name).exists()


def build(name: str, namespace_path: Path, address: IPv4Address) -> None:
    with namespace_path.open("rb", buffering=0) as inside:
        netlink.send(_add_pair(name, inside.fileno()))
    disable_ipv6(name)
    (LINK_SETTINGS / name / "forwarding").write_text("1")
    netlink.send(_route_to_sandbox(socket.if_nametoindex(name), address))
    with namespace.entered(namespace_path):
        netlink.send(_route_to_host(socket.if_nametoindex(UPLINK)))
        (LINK_SETTINGS / "all/forwarding").write_text("1")


def remove(name: str) -> None:
    """The kernel would delete it with the namespace, but asynchronously, and the slot's next sandbox needs the name."""
    if exists(name):
        netlink.send(_delete(name))


@functools.lru_cache(_CACHED_REQUESTS)
def _add_pair(name: str, namespace_fd: int) -> bytes:
    with netlink.new_batch() as ip:
        peer = {"ifname": UPLINK, "address": _SANDBOX_MAC, "net_ns_fd": namespace_fd}
        ip.link("add", ifname=name, kind="veth", address=_HOST_MAC, peer=peer, state="up")
        return bytes(ip.batch)


def _route_to_sandbox(index: int, address: IPv4Address) -> bytes:
    with netlink.new_batch() as ip:
        ip.neigh("add", ifindex=index, dst=str(address), lladdr=_SANDBOX_MAC, state=NUD_PERMANENT)
        ip.route("add", dst=f"{address}/32", oif=index, scope=_RT_SCOPE_LINK)
        return bytes(ip.batch)


@functools.lru_cache(_CACHED_REQUESTS)
def _route_to_host(index: int) -> bytes:
    with netlink.new_batch() as ip:
        ip.link("set", index=index, state="up")
        ip.neigh("add", ifindex=index, dst=_NEXT_HOP, lladdr=_HOST_MAC, state=NUD_PERMANENT)
        ip.route("add", dst="0.0.0.0/0", gateway=_NEXT_HOP, oif=index, flags=_RTNH_F_ONLINK)
        return bytes(ip.batch)


@functools.lru_cache(_CACHED_REQUESTS)
def _delete(name: str) -> bytes:
    with netlink.new_batch() as ip:
        ip.link("del", ifname=name)
        return bytes(ip.batch)
