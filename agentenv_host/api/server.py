"""The HTTP server. The API and the traffic for guests share its one port."""

import asyncio
import hmac
import logging
import signal
import socket

from aiohttp import web
from aiohttp.typedefs import Handler
from systemd import daemon

from agentenv_host.address import split_address
from agentenv_host.agent import Agent
from agentenv_host.api import replies
from agentenv_host.api.sandbox_routes import SandboxRoutes
from agentenv_host.api.snapshot_routes import SnapshotRoutes
from agentenv_host.home import stored_api_key
from agentenv_host.plugin.errors import AgentenvError, HostError

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 1 << 20
IDLE_CONNECTION_S = 3600
"""Far above the SDKs' 300, since they do not repeat a request that finds its connection closed."""
BACKLOG = 4096
LINGER_AT_EXIT_S = 1


def make_app(agent: Agent, api_key: str) -> web.Application:
    proxy = agent.providers.proxy

    @web.middleware
    async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except AgentenvError as error:
            if (status := replies.status_of(error)) >= 500:
                log.error("%s %r failed: %s", request.method, request.path, error)
            return replies.error_response(status, str(error))
        except web.HTTPException as error:
            response = replies.error_response(error.status, f"{request.method} {request.path[:200]}: {error.reason}")
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response
        except Exception:
            log.exception("%s %r failed", request.method, request.path)
            return replies.error_response(500, "the agent failed; its log has the reason")

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if proxy.claims(request):
            return await proxy.relay(request, agent.orchestrator.route)
        given = request.headers.get("X-API-Key", "").encode(errors="surrogateescape")
        if request.path != "/health" and not hmac.compare_digest(given, api_key.encode()):
            return replies.error_response(401, f"the X-API-Key header is {'wrong' if given else 'missing'}")
        return await handler(request)

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ready"})

    app = web.Application(middlewares=[errors_as_json, gate], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/health", health), *SandboxRoutes(agent).table(), *SnapshotRoutes(agent).table()])
    return app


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
    )
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    await runner.setup()
    try:
        await _listen(runner, listen)
        daemon.notify("READY=1")
        await stopping.wait()
        log.info("stopping; running sandboxes carry on")
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, address: str) -> None:
    """On the sockets that were passed in, as by systemd's socket activation, or else on `address`."""
    sockets = [socket.socket(fileno=fd) for fd in daemon.listen_fds()]
    passed: list[web.BaseSite] = [web.SockSite(runner, listener, backlog=BACKLOG) for listener in sockets]
    for site in passed or [web.TCPSite(runner, *split_address(address), backlog=BACKLOG)]:
        try:
            await site.start()
        except OSError as error:
            hint = "choose another address with --listen"
            raise HostError(f"cannot listen on {address}: {error.strerror}", hint=hint) from error
        log.info("ready at %s", site.name)
