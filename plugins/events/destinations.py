"""Where a webhook may point: at the public internet, and at the ranges that the operator has allowed."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from agentenv_host.plugin.local_addresses import is_local

Address = IPv4Address | IPv6Address
Range = IPv4Network | IPv6Network

_CLOSED_V4 = tuple(map(IPv4Network, ("192.0.0.0/24", "224.0.0.0/4", "168.63.129.16/32")))
"""Which `is_global` passes: protocol assignments, multicast, and Azure's services for its own machines."""
_UNICAST_V6 = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")


def is_allowed(text: str, allowed: Sequence[Range]) -> bool:
    """`text` is the address of a socket. It sends no packet."""
    try:
        address = ip_address(text)
    except ValueError:  # such as 127.1, which the C library would read in its own way
        return False
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return any(address in each for each in allowed) or (is_public(address) and not is_local(address))


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not any(address in each for each in _CLOSED_V4)
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    return address in _UNICAST_V6 and address.is_global and not (address.sixtofour or address.teredo)
