"""The two kinds of server whose requests the gateway rewrites: a named service, and a site that has a rule."""

import functools
import hmac
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from anyio.abc import ByteStream

from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.gateway import dialling
from agentenv_plugins.gateway.authority import Authority
from agentenv_plugins.gateway.headers import OWN_PREFIX, SANDBOX_ID, TEAM, Header, key_of, passed_on, values_of
from agentenv_plugins.gateway.keys import Keys
from agentenv_plugins.gateway.protocol import HTTPS_PORT, Profile, Setup
from agentenv_plugins.gateway.relay import Server
from agentenv_plugins.gateway.requests import RefusalError, Request
from agentenv_plugins.gateway.secret import PLACEHOLDER, is_randomized, locator_of
from agentenv_plugins.gateway.secret_store import read_secret


class Operator:
    """The operator's settings, and what is made from them at its first use."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @functools.cached_property
    def keys(self) -> Keys:
        if not self.setup.key:
            raise RefusalError(502, "the host has no key")
        return Keys(self.setup.key)

    @functools.cached_property
    def authority(self) -> Authority:
        return Authority(self.keys)

    @property
    def client_context(self) -> ssl.SSLContext:
        return dialling.client_context(self.setup.authorities, with_the_systems=True)

    def secret_for(self, team: str, placeholder: re.Match[str]) -> str:
        """Read anew for each request, so that a new version or a deletion holds at once."""
        try:
            secret = read_secret(self.setup.secrets, locator_of(placeholder, team))
            if secret and secret.answers_to(placeholder, team):
                return secret.value(self.keys)
        except AgentenvError as error:
            raise RefusalError(502, error.message) from None
        raise RefusalError(502, "a secret that this request needs has been deleted")


@dataclass
class Client:
    """A sandbox. Its open connections see each change of this."""

    sandbox_id: str
    profile: Profile
    operator: Operator


@dataclass
class NamedService(Server):
    """A connection carries one request, so a server that leaves a body unread cannot take that for another request."""

    client: Client
    name: str
    keeps_its_connection = False

    def headers_for(self, request: Request) -> list[Header]:
        service = self.client.operator.setup.services[self.name]
        added = {name.encode(): value.get_secret_value().encode() for name, value in service.headers.items()}
        kept = [each for each in passed_on(request.headers, added) if not key_of(each[0]).startswith(OWN_PREFIX)]
        own = (b"Host", service.authority.encode()), (SANDBOX_ID, self.client.sandbox_id.encode())
        return [*own, (TEAM, self.client.profile.team.encode()), *added.items(), *kept]

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[ByteStream]:
        operator = self.client.operator
        service = operator.setup.services[self.name]
        with ExitStack() as sockets:
            async with dialling.reaching(self.name, operator.setup.timeout_scale):
                stream: ByteStream = await dialling.from_the_host(service.host, service.url.port or 80, sockets)
                if service.url.scheme == "https":
                    stream = await dialling.with_tls(stream, service.host, operator.client_context)
            yield stream


@dataclass
class RuledSite(Server):
    """Whatever address the guest dialled, only a server with a certificate for `name` gets a request."""

    client: Client
    name: str
    dial: Callable[[], Awaitable[ByteStream]]
    keeps_its_connection = True

    def headers_for(self, request: Request) -> list[Header]:
        rule = self.client.profile.rule_for(self.name) or {}
        host = request.host or self.name.encode()
        is_named = host.lower().removesuffix(b":%d" % HTTPS_PORT).removesuffix(b".") == self.name.encode()
        secret_for = partial(self.client.operator.secret_for, self.client.profile.team)
        added = [
            (name.encode(), PLACEHOLDER.sub(secret_for, value).encode())
            for name, value in rule.items()
            if is_named and (not is_randomized(value) or _has(request, name, value))
        ]
        return [(b"Host", host), *added, *passed_on(request.headers, [name.encode() for name in rule])]

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[ByteStream]:
        operator = self.client.operator
        async with dialling.reaching(self.name, operator.setup.timeout_scale):
            stream = await dialling.with_tls(await self.dial(), self.name, operator.client_context)
        yield stream


def _has(request: Request, name: str, value: str) -> bool:
    sent = values_of(request.headers, name.lower().encode())
    return len(sent) == 1 and hmac.compare_digest(sent[0], value.strip(" \t").encode())
