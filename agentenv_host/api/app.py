"""The application: the API behind its key."""

import functools
import hmac
import logging
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.agent import Agent
from agentenv_host.api import (
    build_routes,
    history_routes,
    node_routes,
    openapi,
    prometheus,
    sandbox_routes,
    snapshot_routes,
    template_routes,
)
from agentenv_host.api.replies import Error
from agentenv_host.plugin.errors import AgentenvError, CapacityError

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 1 << 20
_MODULES = sandbox_routes, history_routes, snapshot_routes, template_routes, build_routes, node_routes
OPERATIONS = [operation for module in _MODULES for operation in module.operations]
OPEN_PATHS = ("/health", "/openapi.json")


def make_app(agent: Agent, api_key: Callable[[], str]) -> web.Application:
    cluster = agent.providers.cluster

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (_is_open(request) or (cluster and cluster.is_from_a_peer(request))):
            given = _key_of(request).encode(errors="surrogateescape")
            if not hmac.compare_digest(given, api_key().encode()):
                return Error(code=401, message=f"the X-API-Key header is {'wrong' if given else 'missing'}").response()
        return await (cluster.handle(request, handler) if cluster else handler(request))

    app = web.Application(middlewares=[_errors_as_json, gate], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/health", _health), web.get("/openapi.json", _document)])
    app.add_routes(web.route(o.method, o.path, functools.partial(o.handle, agent)) for o in OPERATIONS)
    app.router.add_get("/metrics", functools.partial(prometheus.scrape, agent))
    for plugin, routes in agent.plugin_routes.items():
        for route in routes:
            path = f"/plugins/{plugin}/{route.path.lstrip('/')}".removesuffix("/")
            app.add_routes([web.RouteDef(route.method, path, route.handler, route.kwargs)])
    return app


def _is_open(request: web.Request) -> bool:
    return request.path in OPEN_PATHS or request.raw_path.startswith(build_routes.UPLOADS)


def _key_of(request: web.Request) -> str:
    """Any Prometheus can send a bearer token."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return request.headers.get("X-API-Key", token if scheme == "Bearer" and request.path == "/metrics" else "")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except AgentenvError as error:
        if (reply := Error.of(error)).code == 500:
            log.error("%s %r failed: %s", request.method, request.path, error)
        response = reply.response()
        if isinstance(error, CapacityError):
            response.headers["Retry-After"] = str(error.retry_after_s)
        return response
    except web.HTTPException as error:
        if error.status < 400:  # as a plugin's route may raise
            raise
        response = Error(
            code=error.status, message=f"{request.method} {request.path[:200]!r}: {error.reason}"
        ).response()
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except Exception:
        log.exception("%s %r failed", request.method, request.path)
        return Error(code=500, message="the agent failed; its log has the reason").response()


async def _health(request: web.Request) -> web.Response:
    return web.json_response({"status": "ready"})


async def _document(request: web.Request) -> web.Response:
    return web.json_response(openapi.document(OPERATIONS))
