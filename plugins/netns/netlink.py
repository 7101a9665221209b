"""Netlink, for threads that move between namespaces. Every call blocks.

pyroute2 encodes the requests. That takes far longer than the kernel's work, so callers cache the encoded bytes.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from pyroute2 import IPBatch

NUD_PERMANENT = 0x80
NETLINK_NETFILTER = 12
ACKNOWLEDGED = 0x5
HEADER = struct.Struct("IHH8x")
_LENGTH, _ATTRIBUTE = struct.Struct("I"), struct.Struct("HH")
_ACKNOWLEDGEMENT = struct.Struct("16xi")
_MAX_REPLY_BYTES = 4096


def new_batch() -> closing[IPBatch]:
    """An IPRoute that sends nothing, and encodes its requests into its `batch` attribute."""
    return closing(IPBatch())


def send(requests: bytes, protocol: int = socket.NETLINK_ROUTE) -> None:
    """Sends them in the calling thread's namespace. Raises OSError at the first that fails."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        for request in split(requests):
            exchange(kernel, request)


def exchange(kernel: socket.socket, request: bytes) -> None:
    kernel.send(request)
    await_acknowledgement(kernel)


def await_acknowledgement(kernel: socket.socket) -> None:
    (error,) = _ACKNOWLEDGEMENT.unpack_from(kernel.recv(_MAX_REPLY_BYTES))
    if error:
        raise OSError(-error, os.strerror(-error))


def split(messages: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(messages):
        (length,) = _LENGTH.unpack_from(messages, at)
        yield messages[at : at + length]
        at += length + -length % 4


def message(kind: int, flags: int, body: bytes) -> bytes:
    return HEADER.pack(HEADER.size + len(body), kind, flags) + body


def attribute(kind: int, value: bytes) -> bytes:
    """Of a value whose length is a multiple of four."""
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value


def attributes(encoded: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at < len(encoded):
        length, kind = _ATTRIBUTE.unpack_from(encoded, at)
        found[kind] = encoded[at + _ATTRIBUTE.size : at + length]
        at += length + -length % 4
    return found


def disable_ipv6(link: str) -> None:
    switch = Path("/proc/sys/net/ipv6/conf", link, "disable_ipv6")
    if switch.exists():  # a kernel may have no IPv6
        switch.write_text("1")
