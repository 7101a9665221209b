"""The protocol between the agent and the network daemon. A call is one line of JSON, and so is its reply.

The daemon is not restarted when the agent is upgraded. An older one ignores fields that it does not know.
"""

import functools
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from agentenv_host.plugin.network import Diversion, EgressPolicy

UPLINK = "uplink"
"""The name of the veth interface inside the sandbox's namespace."""
DNS_PORT = 53
DIVERTED_PORT = 1023
"""Below those that the kernel picks for the agent's own connections."""
LOG_GROUP = 1
ALLOWED, DENIED = "allowed", "denied"
VERSION = 2
"""From 2 on, the daemon diverts connections and records them."""
MAX_CALL_BYTES = 4 << 20


@dataclass(frozen=True)
class Places:
    """The paths of the daemon's files and of the namespaces."""

    runtime: Path

    @functools.cached_property
    def namespaces(self) -> Path:
        return self.runtime / "netns"

    @property
    def folder(self) -> Path:
        return self.runtime / "netd"

    @property
    def socket(self) -> Path:
        return self.folder / "socket"

    @property
    def host_namespace(self) -> Path:
        """The agent's network namespace, which need not be the one that its supervisor starts services in."""
        return self.folder / "host"

    def namespace(self, slot: int) -> Path:
        return _child(self.namespaces, slot)

    def slots_with_namespace(self) -> list[int]:
        return [int(path.name) for path in self.namespaces.glob("[0-9]*")]

    def state(self, slot: int) -> Path:
        return self.folder / f"{slot}.json"

    def connections(self, slot: int) -> Path:
        return self.folder / f"{slot}.connections"

    def slots_with_state(self) -> list[int]:
        return [int(path.stem) for path in self.folder.glob("*.json")]


@functools.cache
def _child(folder: Path, slot: int) -> Path:
    return folder / str(slot)


class Assignment(BaseModel):
    """One sandbox's network configuration. It includes the operator's settings, so changing them needs no restart."""

    model_config = ConfigDict(frozen=True)
    egress: EgressPolicy
    address: IPv4Address
    closed: tuple[IPv4Network, ...]
    max_connections: int
    dns_servers: tuple[IPv4Address, ...]
    dns_timeout_s: float
    diversion: Diversion | None = Field(default=None, exclude_if=lambda diversion: not diversion)


class Call(BaseModel):
    slot: int
    assignment: Assignment | None
    """None stops the slot's resolver and deletes its state."""
    wipe: bool = False
    """With no assignment: the slot keeps the one that it has, if it can be made fit for another guest."""


class Reply(BaseModel):
    error: str | None = None
    wiped: bool = False
    version: int = 1
