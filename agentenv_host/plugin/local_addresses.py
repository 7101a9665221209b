"""Asks the kernel whether an address is the host's own. It sends no packet, and takes no time."""

import socket
import struct
from ipaddress import IPv4Address, IPv6Address

_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST, _RTN_LOCAL = 24, 26, 1, 1, 2
_ROUTE_MESSAGE = struct.Struct("=IHHII BB5xBI")
"""An nlmsghdr, and an rtmsg's family, prefix length, type and flags."""


def is_local(address: IPv4Address | IPv6Address) -> bool:
    """Whether the calling thread's network namespace would route it to itself. It may be a public address."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    destination = struct.pack("=HH", 4 + len(address.packed), _RTA_DST) + address.packed
    header = _ROUTE_MESSAGE.size + len(destination), _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(_ROUTE_MESSAGE.pack(*header, family, address.max_prefixlen, 0, 0) + destination)
        _, kind, *_, route_type, _ = _ROUTE_MESSAGE.unpack_from(netlink.recv(8192))
    return bool(kind == _RTM_NEWROUTE and route_type == _RTN_LOCAL)  # the reply is an error if there is no route
