"""What the agent and the network daemon agree on. A call is one line of JSON, and so is its reply."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from agentenv_host.plugin.network import EgressPolicy

UPLINK = "uplink"
"""The sandbox's end of its link to the host."""
DNS_PORT = 53
MAX_CALL_BYTES = 4 << 20


@dataclass(frozen=True)
class Places:
    runtime: Path

    @property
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
        """The agent's, which need not be the one that its supervisor starts services in."""
        return self.folder / "host"

    def namespace(self, slot: int) -> Path:
        return self.namespaces / str(slot)

    def state(self, slot: int) -> Path:
        return self.folder / f"{slot}.json"

    def slots_with_state(self) -> list[int]:
        return [int(path.stem) for path in self.folder.glob("*.json")]


class Assignment(BaseModel):
    """All that the daemon knows of a sandbox. The operator's settings are in it, so a change needs no new daemon."""

    model_config = ConfigDict(frozen=True)
    egress: EgressPolicy
    address: IPv4Address
    closed: tuple[IPv4Network, ...]
    max_connections: int
    dns_servers: tuple[IPv4Address, ...]
    dns_timeout_s: float


class Call(BaseModel):
    slot: int
    assignment: Assignment | None
    """None ends the slot's service."""


class Reply(BaseModel):
    error: str | None = None
