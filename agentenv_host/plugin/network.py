"""The networking provider, and the addresses that every guest has.

Clones wake with their snapshot's addresses, so all guests have the same ones, each in its own namespace.
"""

import socket
from abc import ABC, abstractmethod
from pathlib import Path

from agentenv_host.plugin.provider import Provider

TAP = "tap0"
PREFIX_LENGTH = 30
GATEWAY_ADDRESS = "169.254.0.1"
GATEWAY_MAC = "02:61:65:00:00:01"
GUEST_ADDRESS = "169.254.0.2"
GUEST_MAC = "02:61:65:00:00:02"


class Networking(Provider, ABC):
    @abstractmethod
    async def attach(self, slot: int, uid: int) -> Path:
        """Make a network namespace whose TAP is the gateway and may be opened by `uid`; return its file."""

    @abstractmethod
    def open_socket(self, slot: int) -> socket.socket:
        """A TCP socket, not yet connected, for which GUEST_ADDRESS is this slot's guest."""

    @abstractmethod
    async def release(self, slot: int) -> None:
        """Remove what `attach` made, or the part of it that exists."""
