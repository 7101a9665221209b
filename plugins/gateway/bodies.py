"""The fields of `network` that the gateway owns, in E2B's spelling. An unknown one is refused, at any depth."""

import re
from ipaddress import IPv4Address
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from agentenv_host.plugin.network import parse_destination
from agentenv_host.plugin.operations import Body
from agentenv_plugins.gateway.headers import check_settable
from agentenv_plugins.gateway.secret import PLACEHOLDER

MAX_DOMAINS = 10
MAX_DOMAIN_LENGTH = 128
MAX_LOGIN_BYTES = 255
_ADDRESS = re.compile(r"([A-Za-z0-9_][A-Za-z0-9._-]{0,252}):([0-9]{1,5})")


class _Strict(Body):
    model_config = ConfigDict(extra="forbid")


def _has_known_placeholders(value: str) -> str:
    if "${e2b.identity." in value:
        raise ValueError("identity tokens are not supported")
    if "${e2b." in PLACEHOLDER.sub("", value):
        raise ValueError("it has a placeholder that is not a secret's")
    return value


_HeaderName = Annotated[str, Field(max_length=64)]
_HeaderValue = Annotated[str, Field(max_length=2048), AfterValidator(_has_known_placeholders)]


class Transform(_Strict):
    headers: Annotated[dict[_HeaderName, _HeaderValue], Field(max_length=20), AfterValidator(check_settable)] = Field(
        {}
    )


class Rule(_Strict):
    transform: Transform | None = None


def _by_domain(rules: dict[str, list[Rule]]) -> dict[str, list[Rule]]:
    found = {}
    for key, each in rules.items():
        try:
            domain = parse_destination(key)
        except ValueError:
            domain = ""
        if not isinstance(domain, str) or not 0 < len(domain) <= MAX_DOMAIN_LENGTH:
            raise ValueError(f"{key[:64]!r} is not a name like example.com or *.example.com, of up to 128 characters")
        if domain in found:
            raise ValueError(f"{domain} is given twice")
        found[domain] = each
    return found


_Rules = Annotated[
    dict[str, Annotated[list[Rule], Field(max_length=1)]], Field(max_length=MAX_DOMAINS), AfterValidator(_by_domain)
]


def _fits_a_login(text: str) -> str:
    if len(text.encode()) > MAX_LOGIN_BYTES:
        raise ValueError(f"it may have {MAX_LOGIN_BYTES} bytes")
    return text


_Login = Annotated[str, AfterValidator(_fits_a_login)]


class ProxyTls(_Strict):
    enabled: bool
    server_name: (
        Annotated[str, Field(pattern=r"^([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{0,63}$", max_length=253)] | None
    ) = None
    ca_cert: Annotated[str, Field(max_length=64 << 10)] | None = None

    @model_validator(mode="after")
    def _is_used(self) -> Self:
        if not self.enabled and (self.server_name or self.ca_cert):
            raise ValueError("serverName and caCert need enabled: true")
        return self


class EgressProxy(_Strict):
    address: str
    username: _Login | None = None
    password: _Login | None = Field(default=None, repr=False)
    tls: ProxyTls | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if not ((found := _ADDRESS.fullmatch(self.address)) and 0 < int(found[2]) < 1 << 16):
            raise ValueError("address must be HOST:PORT, with a name or an IPv4 address")
        if self.password and not self.username:
            raise ValueError("a password needs a username")
        return self


class GatewayFields(Body):
    rules: _Rules | None = None
    egress_proxy: EgressProxy | None = None
    dns_servers: Annotated[tuple[IPv4Address, ...], Field(max_length=64)] | None = None
