"""Listening. The API and the traffic for guests share each port."""

import asyncio
import logging
import signal
import socket
import ssl

from aiohttp import web
from systemd import daemon

from agentenv_host.address import split_address
from agentenv_host.agent import Agent
from agentenv_host.api.app import make_app
from agentenv_host.config import AgentSettings
from agentenv_host.home import stored_api_key
from agentenv_host.plugin.envd import MAX_HEADER_BYTES
from agentenv_host.plugin.errors import HostError, InvalidError

log = logging.getLogger(__name__)

IDLE_CONNECTION_S = 3600
"""Far above the SDKs' 300, since they do not repeat a request that finds its connection closed."""
MAX_HEADERS = 128
BACKLOG = 4096
LINGER_AT_EXIT_S = 1


async def serve(agent: Agent, listen: str) -> None:
    """Until SIGTERM or SIGINT."""
    settings = agent.config.agent
    runner = web.AppRunner(
        make_app(agent, settings.api_key or stored_api_key(settings.home)),
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,  # a client that leaves must release its stream, however silent
        keepalive_timeout=IDLE_CONNECTION_S,
        shutdown_timeout=LINGER_AT_EXIT_S,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        max_headers=MAX_HEADERS,
    )
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    await runner.setup()
    try:
        for site in _sites(runner, listen, settings):
            try:
                await site.start()
            except OSError as error:
                raise HostError(
                    f"cannot listen at {site.name}: {error.strerror}", hint="choose another address"
                ) from error
            log.info("ready at %s", site.name)
        daemon.notify("READY=1")
        await stopping.wait()
        log.info("stopping; running sandboxes carry on")
        agent.admission.close()  # while those who wait can still be answered
    finally:
        await runner.cleanup()


def _sites(runner: web.AppRunner, address: str, settings: AgentSettings) -> list[web.BaseSite]:
    """Sockets that were passed in, as by systemd's socket activation, take the place of `address`."""
    passed = [socket.socket(fileno=fd) for fd in daemon.listen_fds()]
    sites: list[web.BaseSite] = [web.SockSite(runner, listener, backlog=BACKLOG) for listener in passed]
    if not passed:
        sites.append(web.TCPSite(runner, *split_address(address), backlog=BACKLOG))
    if tls := settings.tls:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(tls.certificate, tls.key, password=b"")
        except OSError as error:
            hint = "both must be PEM files, and the key the certificate's own, without a password"
            raise InvalidError(f"cannot load {tls.certificate} and {tls.key}: {error.strerror}", hint=hint) from error
        # First, so that the agent does not report itself healthy and then fail to listen here.
        sites.insert(0, web.TCPSite(runner, *split_address(tls.listen), ssl_context=context, backlog=BACKLOG))
    return sites
