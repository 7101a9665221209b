"""Deletes tracked connections in the calling thread's namespace. Every call blocks.

Entries go back to the kernel as they came from it. pyroute2 would decode each, and a guest may leave thousands.
"""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address

from agentenv_plugins.netns import netlink
from agentenv_plugins.netns.netlink import ACKNOWLEDGED, HEADER, attribute

# From <linux/netlink.h> and <linux/netfilter/nfnetlink_conntrack.h>.
_NLMSG_ERROR, _NLMSG_DONE, _NESTED = 2, 3, 0x8000
_GET, _DELETE = 0x101, 0x102
_DUMP = 0x301
_TUPLE_ORIG, _TUPLE_IP, _IP_V4_SRC, _FILTER, _FILTER_ORIG_FLAGS, _BY_SOURCE = 1, 1, 1, 25, 1, 1
_IPV4 = bytes([socket.AF_INET, 0, 0, 0])


def forget_all() -> None:
    netlink.send(netlink.message(_DELETE, ACKNOWLEDGED, _IPV4), netlink.NETLINK_NETFILTER)


def forget_from(source: IPv4Address) -> None:
    """Those that began at that address."""
    origin = attribute(_TUPLE_ORIG | _NESTED, attribute(_TUPLE_IP | _NESTED, attribute(_IP_V4_SRC, source.packed)))
    by_source = attribute(_FILTER | _NESTED, attribute(_FILTER_ORIG_FLAGS, struct.pack("I", _BY_SOURCE)))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETLINK_NETFILTER) as kernel:
        kernel.send(netlink.message(_GET, _DUMP, _IPV4 + origin + by_source))
        for entry in list(_dumped(kernel)):
            with suppress(FileNotFoundError):  # it has timed out since
                netlink.exchange(kernel, netlink.message(_DELETE, ACKNOWLEDGED, entry))


def _dumped(kernel: socket.socket) -> Iterator[bytes]:
    while batch := kernel.recv(1 << 16):
        for message in netlink.split(batch):
            kind, body = HEADER.unpack_from(message)[1], message[HEADER.size :]
            if kind not in (_NLMSG_ERROR, _NLMSG_DONE):
                yield body
            elif error := -struct.unpack_from("i", body)[0]:
                raise OSError(error, f"listing tracked connections gave {errno.errorcode[error]}")
            else:
                return
