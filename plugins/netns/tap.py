"""Creates a sandbox's network namespace, with one tap device and no uplink."""

import fcntl
import functools
import socket
import struct
from pathlib import Path

from agentenv_host.plugin import network
from agentenv_plugins.netns import namespace, netlink
from agentenv_plugins.netns.netlink import NUD_PERMANENT, disable_ipv6

TUN = Path("/dev/net/tun")
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_KEEPING_NOTHING = {"tcp_max_tw_buckets": "0", "tcp_no_metrics_save": "1"}
"""Of a connection that has closed, since the namespace may get another guest."""


def build(path: Path, uid: int) -> None:
    with namespace.created(path):
        disable_ipv6("default")  # no rule filters IPv6, and solicitations would wake the guest for nothing
        for name, value in _KEEPING_NOTHING.items():
            Path("/proc/sys/net/ipv4", name).write_text(value)
        with TUN.open("r+b", buffering=0) as tun:
            request = struct.pack("16sH22x", network.TAP.encode(), _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR)
            fcntl.ioctl(tun, _TUNSETIFF, request)
            fcntl.ioctl(tun, _TUNSETOWNER, uid)
            fcntl.ioctl(tun, _TUNSETPERSIST, 1)
        netlink.send(_gateway_requests(socket.if_nametoindex(network.TAP)))


@functools.cache
def _gateway_requests(index: int) -> bytes:
    """Configures the tap as the guest's gateway. Both MACs are fixed, so neither side needs ARP after a restore."""
    with netlink.new_batch() as ip:
        ip.link("set", index=index, address=network.GATEWAY_MAC, state="up")
        ip.addr("add", index=index, address=network.GATEWAY_ADDRESS, prefixlen=network.PREFIX_LENGTH)
        ip.neigh("add", ifindex=index, dst=network.GUEST_ADDRESS, lladdr=network.GUEST_MAC, state=NUD_PERMANENT)
        return bytes(ip.batch)
