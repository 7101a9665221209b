"""What the agent tells the gateway daemon, all of it in files, from which a restarted daemon needs no agent to recover.

A call is one line, with the id of a sandbox whose file has changed or gone. The reply is an error's text, or empty.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path
from re import Match
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_serializer

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_plugins.gateway.secret import PLACEHOLDER
from agentenv_plugins.gateway.settings import Service

HTTPS_PORT = 443
PROXY_PASSWORD = "the egress proxy's password"


@dataclass(frozen=True)
class Places:
    folder: Path

    @property
    def socket(self) -> Path:
        return self.folder / "socket"

    @property
    def receiver(self) -> Path:
        return self.folder / "receiver"

    @property
    def host_namespace(self) -> Path:
        """The agent's network namespace, which need not be the one that its supervisor starts services in."""
        return self.folder / "namespace"

    @property
    def setup(self) -> Path:
        return self.folder / "setup.json"

    @property
    def profiles(self) -> Path:
        return self.folder / "sandboxes"


class _Known(BaseModel):
    """A field of a later release is refused, since it may be a restriction."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class Proxy(_Known):
    host: str
    port: int
    username: str | None = None
    sealed_password: str | None = None
    tls: bool = False
    server_name: str | None = None
    authorities: str | None = None


class Profile(_Known):
    """All that the gateway keeps of one sandbox. It is also what the sandbox's record holds."""

    format: Literal[1] = 1
    services: tuple[str, ...] = ()
    """As guests spell them."""
    rules: dict[str, dict[str, str]] = Field(default={})
    """By domain, the headers to set."""
    proxy: Proxy | None = None
    dns_servers: tuple[IPv4Address, ...] | None = None
    key_id: str | None = None
    """Of the key that its password is sealed with, and that its guest trusts."""
    team: str = DEFAULT_TEAM
    """Whose secrets its rules may use."""

    @property
    def needs_daemon(self) -> bool:
        return bool(self.services or self.rules or self.proxy)

    def rule_for(self, name: str) -> dict[str, str] | None:
        """That of the exact name, or else of the longest suffix."""
        labels = name.split(".")
        keys = name, *(".".join(["*", *labels[depth:]]) for depth in range(1, len(labels)))
        return next((self.rules[key] for key in keys if key in self.rules), None)

    def placeholders(self) -> Iterator[Match[str]]:
        return (found for rule in self.rules.values() for text in rule.values() for found in PLACEHOLDER.finditer(text))


class Setup(_Known):
    """The operator's settings."""

    format: Literal[1] = 1
    services: dict[str, Service]
    """By the name that guests use."""
    key: str | None = Field(repr=False)
    authorities: str | None
    secrets: Path
    max_connections: int
    timeout_scale: float

    @field_serializer("services")
    def _with_their_headers(self, services: dict[str, Service]) -> dict[str, object]:
        return {
            name: {"url": str(each.url), "headers": {k: text.get_secret_value() for k, text in each.headers.items()}}
            | each.model_dump(include={"teams"}, exclude_none=True)
            for name, each in services.items()
        }
