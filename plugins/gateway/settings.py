"""The table [gateway]."""

import re
import zlib
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, SecretStr, field_validator, model_validator

from agentenv_host.plugin.host import Settings
from agentenv_host.plugin.network import Endpoint
from agentenv_plugins.gateway.headers import OWN_PREFIX, check_settable, key_of

SUFFIX = ".internal"
MAX_SERVICES = 256
_ADDRESSES = IPv4Network("169.254.128.0/19")
"""Clear of the addresses at which clouds serve metadata."""
_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


class Service(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    url: HttpUrl
    headers: dict[str, SecretStr] = Field(default={})
    teams: tuple[str, ...] | None = None
    """Those whose sandboxes may use it. None is all."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_url(cls, given: object) -> object:
        return {"url": given} if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _is_an_origin(cls, url: HttpUrl) -> HttpUrl:
        if url.path != "/" or url.query or url.fragment or url.username or url.password:
            raise ValueError("give only the scheme, host and port: guests choose the path, and a key goes in headers")
        return url

    @field_validator("headers")
    @classmethod
    def _can_be_set(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        check_settable({name: value.get_secret_value() for name, value in headers.items()})
        if any(key_of(name.encode()).startswith(OWN_PREFIX) for name in headers):
            raise ValueError("names that start with Agentenv- are the host's")
        return headers

    def serves(self, team: str) -> bool:
        return self.teams is None or team in self.teams

    @property
    def host(self) -> str:
        return str(self.url.host).strip("[]")

    @property
    def authority(self) -> str:
        return str(self.url).split("/")[2]

    @property
    def guest_port(self) -> int:
        """Guests speak plain HTTP, which clients do not expect on 443."""
        return 80 if (self.url.scheme, self.url.port) == ("https", 443) else self.url.port or 80


class GatewaySettings(Settings):
    table = "gateway"
    services: dict[str, Service] = Field(default={}, max_length=MAX_SERVICES)
    key: SecretStr | None = Field(default=None, min_length=32)
    authority: Path | None = None
    default_dns_servers: tuple[IPv4Address, ...] = ()
    """E2B opens 8.8.8.8, since its guests ask that one. Ours ask the host, and would only gain a way out."""
    max_connections: int = Field(default=1024, ge=1)

    @field_validator("services")
    @classmethod
    def _are_labels(cls, services: dict[str, Service]) -> dict[str, Service]:
        for name in services:
            if not _LABEL.fullmatch(name.lower()):
                raise ValueError(f"{name!r} must be letters, digits and hyphens: guests add {SUFFIX} to it")
        if len(lowered := {name.lower(): service for name, service in services.items()}) < len(services):
            raise ValueError("two names differ only in case")
        return lowered

    def endpoints(self) -> dict[str, Endpoint]:
        """By the name that guests use. An address comes from that name, so a guest may keep it as it changes nodes."""
        by_number: dict[int, Endpoint] = {}
        for label, service in sorted(self.services.items()):
            number = zlib.crc32(label.encode()) % _ADDRESSES.num_addresses
            while number in by_number:
                number = (number + 1) % _ADDRESSES.num_addresses
            by_number[number] = Endpoint(name=label + SUFFIX, address=_ADDRESSES[number], port=service.guest_port)
        return {each.name: each for each in by_number.values()}
