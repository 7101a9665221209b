"""Listening. The API and the traffic for guests share each port."""

import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from systemd import daemon

from agentenv_host.address import split_address
from agentenv_host.agent import Agent
from agentenv_host.api.app import make_app
from agentenv_host.config import AgentSettings, TlsSettings
from agentenv_host.home import stored_api_key
from agentenv_host.plugin.envd import MAX_HEADER_BYTES
from agentenv_host.plugin.errors import HostError, InvalidError, host_failure

log = logging.getLogger(__name__)

IDLE_CONNECTION_S = 3600
"""Far above the SDKs' 300, since they do not repeat a request that finds its connection closed."""
MAX_HEADERS = 128
BACKLOG = 4096
LINGER_AT_EXIT_S = 1


class Credentials:
    """The API key and the certificate, which a reload may replace."""

    def __init__(self, settings: AgentSettings) -> None:
        self._home = settings.home
        self._tls = settings.tls
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.set_alpn_protocols(["http/1.1"])
        self.load(settings.api_key)

    def load(self, configured_key: str | None) -> None:
        """Changes nothing if it fails."""
        with host_failure("read the API key"):
            key = configured_key or stored_api_key(self._home)
        if self._tls:
            # Tried elsewhere first: a failure would leave the context with the new certificate and the old key.
            for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.context):
                _load_certificate(context, self._tls)
        self.api_key = key


def _load_certificate(context: ssl.SSLContext, tls: TlsSettings) -> None:
    try:
        context.load_cert_chain(tls.certificate, tls.key, password=b"")
    except OSError as error:
        hint = "both must be PEM files, and the key the certificate's own, without a password"
        raise InvalidError(f"cannot load {tls.certificate} and {tls.key}: {error.strerror}", hint=hint) from error


@asynccontextmanager
async def listening(agent: Agent, address: str, credentials: Credentials) -> AsyncIterator[None]:
    runner = web.AppRunner(
        make_app(agent, lambda: credentials.api_key),
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,  # a client that leaves must release its stream, however silent
        keepalive_timeout=IDLE_CONNECTION_S,
        shutdown_timeout=LINGER_AT_EXIT_S,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        max_headers=MAX_HEADERS,
    )
    await runner.setup()
    try:
        for site in _sites(runner, address, agent.config.agent.tls, credentials.context):
            try:
                await site.start()
            except OSError as error:
                raise HostError(
                    f"cannot listen at {site.name}: {error.strerror}", hint="choose another address"
                ) from error
            log.info("ready at %s", site.name)
        yield
        agent.admission.close()  # while those who wait can still be answered
    finally:
        await runner.cleanup()


def _sites(runner: web.AppRunner, address: str, tls: TlsSettings | None, context: ssl.SSLContext) -> list[web.BaseSite]:
    """Sockets that were passed in, as by systemd's socket activation, take the place of `address`."""
    passed = [socket.socket(fileno=fd) for fd in daemon.listen_fds()]
    sites: list[web.BaseSite] = [web.SockSite(runner, listener, backlog=BACKLOG) for listener in passed]
    if not passed:
        sites.append(web.TCPSite(runner, *split_address(address), backlog=BACKLOG))
    if tls:  # first, so that the agent does not report itself healthy and then fail to listen here
        sites.insert(0, web.TCPSite(runner, *split_address(tls.listen), ssl_context=context, backlog=BACKLOG))
    return sites
