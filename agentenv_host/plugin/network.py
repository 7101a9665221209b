"""The networking provider, the policy that it enforces, and the addresses that every guest has.

Clones wake with their snapshot's addresses, so all guests have the same ones, each in its own namespace.
"""

import re
import socket
from abc import ABC, abstractmethod
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.provider import Provider

TAP = "tap0"
PREFIX_LENGTH = 30
GATEWAY_ADDRESS = "169.254.0.1"
GATEWAY_MAC = "02:61:65:00:00:01"
GUEST_ADDRESS = "169.254.0.2"
GUEST_MAC = "02:61:65:00:00:02"

MAX_DESTINATIONS = 1024
_MAX_NAME_LENGTH = 253
# The last label starts with a letter, so that a mistyped address is not taken for a name.
_DOMAIN = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{0,62}", re.ASCII | re.IGNORECASE)


def parse_destination(entry: str) -> IPv4Network | str:
    """A range of addresses, or a domain name in lower case that may start with `*.`."""
    name = entry.removesuffix(".")
    if len(name) <= _MAX_NAME_LENGTH and _DOMAIN.fullmatch(name):
        return name.lower()
    try:
        return IPv4Network(entry, strict=False)
    except ValueError:
        raise ValueError(
            f"{entry[:64]!r} is not an IPv4 address, an IPv4 CIDR block, or a name like example.com or *.example.com"
        ) from None


def _checked(entry: str) -> str:
    parse_destination(entry)
    return entry


Destinations = Annotated[tuple[Annotated[str, AfterValidator(_checked)], ...], Field(max_length=MAX_DESTINATIONS)]


class EgressPolicy(BaseModel):
    """Where a guest may connect, as its client spelled it. Allow beats deny, and what neither names is allowed."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    allow: Destinations = ()
    deny: Destinations = ()
    internet_access: bool = True
    """False is the same as 0.0.0.0/0 in `deny`."""


class Endpoint(BaseModel):
    """A name that resolves for one guest only, to an address that leads to nothing but its diversion."""

    model_config = ConfigDict(frozen=True)
    name: str
    address: IPv4Address
    """Link-local, so that no policy opens it."""
    port: int


class Diversion(BaseModel):
    """Which of a guest's TCP connections are accepted on the host, and handed to another process."""

    model_config = ConfigDict(frozen=True)
    receiver: Path
    """A unix socket of type SOCK_SEQPACKET. It gets one `Diverted` for each connection."""
    label: str
    endpoints: tuple[Endpoint, ...] = ()
    ports: tuple[int, ...] = ()
    all_ports: bool = False
    """Of these two, only the connections that the policy allows."""


class Diverted(BaseModel):
    """Comes with the connection's descriptor, which resets the connection when it is closed.

    Unless that is to an endpoint, a second follows: a TCP socket, not yet connected, that reaches what a guest with no
    policy would, and so neither the host nor a closed range.
    """

    label: str
    address: IPv4Address
    port: int
    """Both are as the guest dialled them."""
    names: tuple[str, ...] = ()
    """The endpoint's, or else the allowed names that have resolved to that address, newest first."""


class Networking(Provider, ABC):
    @abstractmethod
    async def attach(self, slot: int, uid: int) -> Path:
        """Make a network namespace whose TAP is the gateway and may be opened by `uid`; return its file.

        The guest has no way out until it is given a policy.
        """

    @abstractmethod
    async def set_policy(self, slot: int, policy: EgressPolicy) -> None:
        """Let the guest out as far as `policy` says. On return it holds for open connections too.

        Also called for each VM that an agent adopts, and must then disturb nothing that the policy allows.
        A policy that it cannot enforce raises InvalidError.
        """

    async def divert(self, slot: int, policy: EgressPolicy, diversion: Diversion) -> None:
        """As `set_policy`. The diversion lasts until the next call of either, or `wipe`, and needs no agent."""
        raise InvalidError(f"the network provider {self.name} cannot divert connections")

    def is_closed(self, address: IPv4Address) -> bool:
        """Whether it is known that no policy opens it."""
        return False

    async def connections(self, slot: int) -> ConnectionLog:
        """Those of the slot's present guest."""
        raise InvalidError(f"the network provider {self.name} keeps no record of connections")

    @abstractmethod
    def open_socket(self, slot: int) -> socket.socket:
        """A TCP socket, not yet connected, for which GUEST_ADDRESS is this slot's guest."""

    async def wipe(self, slot: int) -> bool:
        """Its VMM has ended. Make it as `attach` and the last `set_policy` left it, with no trace of that guest.

        With False, `release` follows.
        """
        return False

    @abstractmethod
    async def release(self, slot: int) -> None:
        """Remove what `attach` and `set_policy` made, or the part of it that exists."""
