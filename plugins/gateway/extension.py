"""The gateway inside the agent: turns a client's fields into a sandbox's profile, and a profile into a diversion."""

import asyncio
import contextvars
import functools
import logging
import socket
import ssl
from collections.abc import Collection, Sequence
from ipaddress import IPv4Address
from typing import Any

from pydantic import ValidationError

from agentenv_host.plugin.callers import current_caller
from agentenv_host.plugin.disks import PlatformFile
from agentenv_host.plugin.errors import AgentenvError, ConflictError, DeniedError, InvalidError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.network import MAX_DESTINATIONS, Diversion, EgressPolicy, Networking, parse_destination
from agentenv_host.plugin.network_extension import Egress, Fields, NetworkExtension, Run
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.periodic import repeat
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.text import read_text
from agentenv_plugins.gateway.authority import Authority
from agentenv_plugins.gateway.bodies import EgressProxy, GatewayFields
from agentenv_plugins.gateway.client import GatewayDaemon
from agentenv_plugins.gateway.keys import WRONG_KEY_HINT, Keys, own_key
from agentenv_plugins.gateway.protocol import HTTPS_PORT, PROXY_PASSWORD, Places, Profile, Proxy, Setup
from agentenv_plugins.gateway.secret import is_randomized, locator_of
from agentenv_plugins.gateway.secret_routes import SecretRoutes
from agentenv_plugins.gateway.secret_store import FOLDER, LocalSecrets, SharedSecrets
from agentenv_plugins.gateway.settings import SUFFIX, GatewaySettings
from agentenv_plugins.gateway.trust import files_written, trusting

log = logging.getLogger(__name__)

COPY_INTERVAL_S = 2


class GatewayExtension(NetworkExtension):
    name = "gateway"
    body = GatewayFields

    def __init__(self, host: Host, network: Networking, shared: SnapshotStore | None) -> None:
        self._host, self._network, self._in_a_cluster = host, network, shared is not None
        self._settings = host.settings(GatewaySettings)
        self._endpoints = self._settings.endpoints()
        self._places = Places(host.runtime / "gateway")
        self._daemon = GatewayDaemon(host, self._places)
        copies = self._places.folder / FOLDER
        self._secrets = SharedSecrets(shared, copies) if shared else LocalSecrets(host.home / FOLDER)
        self._attached: dict[str, set[str]] = {}
        """The locators of each one's secrets."""
        self._keys: Keys | None = None
        self._authorities: str | None = None
        self._is_set_up = False
        self._copying: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if path := self._settings.authority:
            self._authorities = _checked_authorities(read_text(path), f"gateway.authority, {path},")
        if self._settings.key:
            self._keys = Keys(self._settings.key.get_secret_value())
        elif not self._in_a_cluster:
            with host_failure("read the gateway's key"):
                self._keys = Keys(await asyncio.to_thread(own_key, self._host.home))

    async def stop(self) -> None:
        if self._copying:
            self._copying.cancel()
            await asyncio.wait([self._copying])
        await self._daemon.stop()

    def operations(self) -> Sequence[Operation]:
        return operations_of(SecretRoutes(self._secrets, self._require_keys))

    # What a client asks for.

    async def accept(self, body: GatewayFields, policy: EgressPolicy) -> Fields:
        rules = {
            domain: given[0].transform.headers if given and given[0].transform else {}
            for domain, given in (body.rules or {}).items()
        }
        if named := sorted(rules.keys() & self._endpoints.keys()):
            raise InvalidError(f"rules cannot apply to the service {named[0]}", hint="the operator sets its headers")
        proxy = await self._accept_proxy(body.egress_proxy) if body.egress_proxy else None
        profile = Profile(
            services=tuple(sorted(_names_in(policy) & self._endpoints.keys())),
            rules=rules,
            proxy=proxy,
            dns_servers=self._accept_dns_servers(body.dns_servers, policy),
            key_id=self._require_keys().id if rules or (proxy and proxy.sealed_password) else None,
        )
        if profile.needs_daemon:
            profile = profile.model_copy(update={"team": current_caller().team})
        self._check_allowed(profile)
        for placeholder in {found[0]: found for found in profile.placeholders()}.values():
            secret = await self._secrets.get(locator_of(placeholder, profile.team))
            if not (secret and secret.answers_to(placeholder, profile.team)):
                shown = "a randomized placeholder" if placeholder["random"] else placeholder[0]
                raise InvalidError(f"a rule has {shown}, and no secret has that placeholder", hint="create it first")
            secret.value(self._require_keys())
        stored = profile.model_dump(mode="json", exclude_defaults=True)
        return stored and {"format": profile.format} | stored

    async def _accept_proxy(self, given: EgressProxy) -> Proxy:
        name, _, port = given.address.rpartition(":")
        try:
            found = await asyncio.get_running_loop().getaddrinfo(name, port, family=socket.AF_INET)
        except (socket.gaierror, UnicodeError):
            raise InvalidError(f"the egress proxy's name, {name}, does not resolve to an IPv4 address") from None
        for *_, (address, *_) in found:
            self._refuse_closed(IPv4Address(address), "the egress proxy")
        tls = given.tls
        return Proxy(
            host=name,
            port=int(port),
            username=given.username or None,
            sealed_password=self._require_keys().seal(given.password, PROXY_PASSWORD) if given.password else None,
            tls=bool(tls and tls.enabled),
            server_name=tls.server_name or None if tls else None,
            authorities=_checked_authorities(tls.ca_cert, "the egress proxy's caCert") if tls and tls.ca_cert else None,
        )

    def _accept_dns_servers(
        self, given: tuple[IPv4Address, ...] | None, policy: EgressPolicy
    ) -> tuple[IPv4Address, ...] | None:
        """The default is stored too, so that a sandbox's reach never grows by an upgrade or a move."""
        for address in given or ():
            self._refuse_closed(address, "a name server")
        if not (_names_in(policy) - self._endpoints.keys() and (policy.deny or not policy.internet_access)):
            return given
        servers = self._settings.default_dns_servers or None if given is None else given
        if len(policy.allow) + len(servers or ()) > MAX_DESTINATIONS:
            raise InvalidError(f"allowOut and dnsServers may have {MAX_DESTINATIONS} entries together")
        return servers

    def _refuse_closed(self, address: IPv4Address, what: str) -> None:
        if self._network.is_closed(address):
            hint = "the operator can open private ranges, but never the host"
            raise InvalidError(f"{what} is at {address}, which is internal and closed to sandboxes", hint=hint)

    def describe(self, stored: Fields) -> Fields:
        profile, shown = _profile_in(stored), dict[str, Any]()
        for domain, headers in profile.rules.items():
            visible = {name: value for name, value in headers.items() if not is_randomized(value)}
            shown.setdefault("rules", {})[domain] = [{"transform": {"headers": visible}}]
        if proxy := profile.proxy:
            tls = {"enabled": True} | ({"serverName": proxy.server_name} if proxy.server_name else {})
            fields = {"address": f"{proxy.host}:{proxy.port}", "username": proxy.username, "tls": proxy.tls and tls}
            shown["egressProxy"] = {name: value for name, value in fields.items() if value}
        if profile.dns_servers is not None:
            shown["dnsServers"] = list(map(str, profile.dns_servers))
        return shown

    # Each VM.

    async def attach(self, sandbox_id: str, stored: Fields, egress: Egress) -> Egress:
        profile, policy = _profile_in(stored), egress.policy
        denies = policy.deny or not policy.internet_access
        if profile.dns_servers and denies and _names_in(policy).difference(profile.services):
            policy = policy.model_copy(update={"allow": (*policy.allow, *map(str, profile.dns_servers))})
        if not profile.needs_daemon:
            await self.detach(sandbox_id)
            return Egress(policy, egress.diversion)
        if egress.diversion:
            raise ConflictError("another plugin diverts this sandbox's connections, so the gateway cannot")
        self._check_servable(profile)
        self._set_up()
        self._attached[sandbox_id] = locators = {locator_of(each, profile.team) for each in profile.placeholders()}
        await self._secrets.provide(locators)
        await self._daemon.set_profile(sandbox_id, profile)
        diversion = Diversion(
            receiver=self._places.receiver,
            label=sandbox_id,
            endpoints=tuple(self._endpoints[name] for name in profile.services),
            ports=(HTTPS_PORT,) if profile.rules else (),
            all_ports=bool(profile.proxy),
        )
        return Egress(policy, diversion)

    def _check_servable(self, profile: Profile) -> None:
        hint = "or replace the sandbox's network with PUT /sandboxes/{id}/network"
        if missing := [name for name in profile.services if name not in self._endpoints]:
            raise ConflictError(f"this host has no service {missing[0]}", hint=f"add it to [gateway.services], {hint}")
        self._check_allowed(profile)
        if profile.key_id and profile.key_id != self._require_keys().id:
            raise ConflictError("the sandbox's network was set under another key", hint=f"{WRONG_KEY_HINT}; {hint}")

    def _check_allowed(self, profile: Profile) -> None:
        for name in profile.services:
            if not self._settings.services[name.removesuffix(SUFFIX)].serves(profile.team):
                hint = "the operator names its teams in [gateway.services]"
                raise DeniedError(f"the team {profile.team} may not use the service {name}", hint=hint)

    async def prepare_guest(self, sandbox_id: str, stored: Fields, run: Run) -> None:
        # A guest with a full disk must still start. Its clients then refuse the gateway's certificates.
        if _profile_in(stored).rules and (status := await run(trusting(self._authority_pem))):
            log.warning("sandbox %s does not trust the gateway: adding its authority gave %d", sandbox_id, status)

    def guest_files(self) -> Sequence[PlatformFile]:
        return files_written(self._authority_pem) if self._keys else ()

    async def detach(self, sandbox_id: str) -> None:
        if self._attached.pop(sandbox_id, None) is not None:
            try:
                await self._daemon.set_profile(sandbox_id, None)
            except AgentenvError as error:
                log.error("the gateway may keep connections of sandbox %s: %s", sandbox_id, error)

    async def recovered(self, running: Collection[str]) -> None:
        for sandbox_id in self._daemon.sandbox_ids():
            self._set_up()
            if sandbox_id not in self._attached:
                self._attached[sandbox_id] = set()
                if sandbox_id not in running:
                    await self.detach(sandbox_id)
                    continue
                try:  # its attach has failed, perhaps since the operator has taken its service away
                    await self._daemon.refresh(sandbox_id)
                except AgentenvError as error:
                    log.error("the gateway may serve sandbox %s by the old settings: %s", sandbox_id, error)
        if self._in_a_cluster:  # only now is it known which are in use
            copying = repeat("copy the secrets in use from the store", self._copy_secrets)
            self._copying = asyncio.create_task(copying, context=contextvars.Context())

    def _set_up(self) -> None:
        if not self._is_set_up:
            setup = Setup(
                services={label + SUFFIX: service for label, service in self._settings.services.items()},
                key=self._keys.key if self._keys else None,
                authorities=self._authorities,
                secrets=self._secrets.folder,
                max_connections=self._settings.max_connections,
                timeout_scale=self._host.timeout_scale,
            )
            self._daemon.set_up(setup)
            self._is_set_up = True

    async def _copy_secrets(self) -> float:
        await self._secrets.withdraw_all_but(in_use := set[str]().union(*self._attached.values()))
        await self._secrets.provide(in_use)
        return COPY_INTERVAL_S

    def _require_keys(self) -> Keys:
        if not self._keys:
            hint = "give every node the same gateway.key"
            raise ConflictError("secrets, rules and a proxy's password need a key that the nodes share", hint=hint)
        return self._keys

    @functools.cached_property
    def _authority_pem(self) -> str:
        return Authority(self._require_keys()).pem


def _profile_in(stored: Fields) -> Profile:
    try:
        return Profile.model_validate(stored)
    except ValidationError:
        message = "the sandbox has a network rule that only a newer gateway can enforce"
        raise ConflictError(message, hint="upgrade agentenv-host on this host") from None


def _names_in(policy: EgressPolicy) -> set[str]:
    return {each for each in map(parse_destination, policy.allow) if isinstance(each, str)}


def _checked_authorities(pem: str, what: str) -> str:
    pem = pem.encode("ascii", "ignore").decode()  # a BOM, or the comments that bundles have
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError):
        raise InvalidError(f"{what} holds no certificate in PEM") from None
    return pem
