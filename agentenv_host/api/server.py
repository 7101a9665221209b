"""Listening. The proxy takes every connection, and passes on to the API what is not for a guest."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from systemd import daemon
from yarl import URL

from agentenv_host.agent.wiring import Agent
from agentenv_host.api.app import make_app
from agentenv_host.plugin.address import split_address
from agentenv_host.plugin.config_file import AgentSettings, TlsSettings
from agentenv_host.plugin.envd import MAX_HEADER_BYTES
from agentenv_host.plugin.errors import HostError, InvalidError, host_failure
from agentenv_host.plugin.proxy import IDLE_CONNECTION_S, MAX_HEADERS, ProtocolFactory
from agentenv_host.state.home import stored_api_key

log = logging.getLogger(__name__)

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
    if tls.client_authority:
        try:
            context.load_verify_locations(tls.client_authority)
        except OSError as error:
            raise InvalidError(
                f"cannot load {tls.client_authority}: {error.strerror}", hint="give a PEM file"
            ) from error
        context.verify_mode = ssl.CERT_OPTIONAL
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which refuses home-made certificates, from Python 3.13 on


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
    async with AsyncExitStack() as undo:
        await runner.setup()
        undo.push_async_callback(runner.cleanup)
        assert runner.server
        protocol = await undo.enter_async_context(agent.providers.proxy.serving(agent.router, runner.server))
        # First, so that the agent does not report itself healthy and then fail to listen here.
        if tls := agent.node.config.agent.tls:
            undo.callback((await _listen(protocol, tls.listen, credentials.context)).close)
        # Sockets that were passed in, as by systemd's socket activation, take the place of `address`.
        places: list[socket.socket | str] = [socket.socket(fileno=fd) for fd in daemon.listen_fds()]
        for place in places or [address]:
            undo.callback((await _listen(protocol, place, None)).close)
        yield
        agent.node.admission.close()  # while those who wait can still be answered


async def _listen(protocol: ProtocolFactory, place: socket.socket | str, tls: ssl.SSLContext | None) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    host, port = split_address(place) if isinstance(place, str) else place.getsockname()[:2]
    url = URL.build(scheme="https" if tls else "http", host=host, port=port)
    try:
        if isinstance(place, str):
            server = await loop.create_server(protocol, host, port, ssl=tls, backlog=BACKLOG)
        else:
            server = await loop.create_server(protocol, sock=place, ssl=tls, backlog=BACKLOG)
    except OSError as error:
        raise HostError(f"cannot listen at {url}: {error.strerror}", hint="choose another address") from error
    log.info("ready at %s", url)
    return server
