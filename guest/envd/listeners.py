"""Finds the workload's TCP listeners in the kernel's tables. A trial connection would disturb them."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

_TABLES = {"/proc/net/tcp": "127.0.0.1", "/proc/net/tcp6": "::1"}
_LISTENING = "0A"


def loopback_address(port: int) -> str | None:
    """A loopback address at which `port` accepts connections. IPv4 comes first."""
    for table, localhost in _TABLES.items():
        for address in _listening_addresses(table, port):
            if address.is_unspecified:
                return localhost
            if address.is_loopback:
                return str(address)
    return None


def _listening_addresses(table: str, port: int) -> Iterator[IPv4Address | IPv6Address]:
    # A kernel without IPv6 has no table for it.
    with suppress(FileNotFoundError), open(table, encoding="ascii") as rows:
        next(rows)
        for _, local, _, state, *_ in map(str.split, rows):
            if state != _LISTENING:
                return  # The listeners come first.
            digits, _, local_port = local.partition(":")
            if int(local_port, 16) == port:
                words = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
                address = ip_address(b"".join(struct.pack("=I", word) for word in words))
                yield getattr(address, "ipv4_mapped", None) or address
