"""The [netns] table, and the address ranges that no policy can allow."""

from ipaddress import IPv4Address, IPv4Network

from pydantic import Field, field_validator

from agentenv_host.plugin.host import Settings

BLOCK_PREFIX_LENGTH = 16
"""A home's block of the address pool has one address for each slot."""

PRIVATE = tuple(map(IPv4Network, ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15")))
NEVER_OPEN = tuple(
    map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "192.0.0.0/24", "224.0.0.0/4", "240.0.0.0/4"))
)


class NetnsSettings(Settings):
    table = "netns"
    open_private_ranges: tuple[IPv4Network, ...] = ()
    dns_servers: tuple[IPv4Address, ...] = ()
    """Empty means those of the host's /etc/resolv.conf."""
    max_connections: int = Field(default=4096, ge=1, lt=1 << 32)
    """Per sandbox, so that none can fill the host's conntrack table."""
    address_pool: IPv4Network = IPv4Network("240.0.0.0/8")
    """Seen only on the host. The default is reserved space, which is unlikely to shadow a real network."""

    @field_validator("open_private_ranges")
    @classmethod
    def _are_private(cls, ranges: tuple[IPv4Network, ...]) -> tuple[IPv4Network, ...]:
        for opened in ranges:
            if not any(opened.subnet_of(private) for private in PRIVATE):
                raise ValueError(f"{opened} is not within {', '.join(map(str, PRIVATE))}")
        return ranges

    @field_validator("address_pool")
    @classmethod
    def _holds_a_block(cls, pool: IPv4Network) -> IPv4Network:
        if pool.prefixlen > BLOCK_PREFIX_LENGTH:
            raise ValueError(f"{pool} is smaller than the /{BLOCK_PREFIX_LENGTH} that each home takes")
        return pool

    def closed_ranges(self) -> tuple[IPv4Network, ...]:
        closed = list(PRIVATE)
        for opened in self.open_private_ranges:
            closed = [part for whole in closed for part in _without(whole, opened)]
        return (*closed, *NEVER_OPEN, self.address_pool)


def _without(whole: IPv4Network, part: IPv4Network) -> list[IPv4Network]:
    if whole.subnet_of(part):
        return []
    return list(whole.address_exclude(part)) if part.subnet_of(whole) else [whole]
