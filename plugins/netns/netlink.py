"""rtnetlink, for threads that move between namespaces. Every call blocks.

pyroute2 encodes the requests. That takes far longer than the kernel's work, so callers cache the encoded bytes.
"""

import os
import socket
import struct
from contextlib import closing
from pathlib import Path

from pyroute2 import IPBatch

NUD_PERMANENT = 0x80
_LENGTH = struct.Struct("I")
_ACKNOWLEDGEMENT = struct.Struct("16xi")
_MAX_REPLY_BYTES = 4096


def new_batch() -> closing[IPBatch]:
    """An IPRoute that sends nothing, and encodes its requests into its `batch` attribute."""
    return closing(IPBatch())


def send(requests: bytes) -> None:
    """Sends them in the calling thread's namespace. Raises OSError at the first that fails."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        while requests:
            (length,) = _LENGTH.unpack_from(requests)
            kernel.send(requests[:length])
            requests = requests[length + -length % 4 :]
            (error,) = _ACKNOWLEDGEMENT.unpack_from(kernel.recv(_MAX_REPLY_BYTES))
            if error:
                raise OSError(-error, os.strerror(-error))


def disable_ipv6(link: str) -> None:
    switch = Path("/proc/sys/net/ipv6/conf", link, "disable_ipv6")
    if switch.exists():  # a kernel may have no IPv6
        switch.write_text("1")
