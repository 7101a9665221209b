"""The application: the API behind its key."""

import functools
import hmac
import logging
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.agent.wiring import Agent
from agentenv_host.api import dispatch, openapi, prometheus
from agentenv_host.api.history_routes import HistoryRoutes
from agentenv_host.api.node_routes import NodeRoutes
from agentenv_host.api.plugin_calls import LocalSandboxes
from agentenv_host.api.replies import Error
from agentenv_host.api.sandbox_routes import SandboxRoutes
from agentenv_host.api.snapshot_routes import SnapshotRoutes
from agentenv_host.plugin.errors import AgentenvError, CapacityError
from agentenv_host.plugin.operations import Operation, operations_of

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 1 << 20
OPEN_PATHS = ("/health", "/openapi.json")


def make_app(agent: Agent, api_key: Callable[[], str]) -> web.Application:
    sandboxes = LocalSandboxes(agent.node, agent.creator, agent.orchestrator, agent.names, agent.envd_of, agent.events)
    idempotency = agent.idempotency(sandboxes)
    operations = [*_own_operations(agent), *agent.plugin_operations(sandboxes), *operations_of(idempotency)]
    operations.sort(key=lambda each: each.path.endswith("{id:.+}"))  # which would match all that is under it
    cluster, open_routes = agent.providers.cluster, set[web.AbstractRoute]()

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not (
            request.path in OPEN_PATHS
            or request.match_info.route in open_routes
            or (cluster and cluster.is_from_a_peer(request))
        ):
            given = _key_of(request).encode(errors="surrogateescape")
            if not hmac.compare_digest(given, api_key().encode()):
                return Error(code=401, message=f"the X-API-Key header is {'wrong' if given else 'missing'}").response()
        return await (cluster.handle(request, handler) if cluster else handler(request))

    async def document(request: web.Request) -> web.Response:
        return web.json_response(openapi.document(operations))

    app = web.Application(middlewares=[_errors_as_json, gate], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/health", _health), web.get("/openapi.json", document)])
    for each in operations:
        handler = functools.partial(dispatch.handle, agent.node.registry, idempotency, each)
        added = app.add_routes([web.route(each.method, each.path, handler)])
        open_routes.update(() if each.needs_key else added)
    app.router.add_get("/metrics", functools.partial(prometheus.scrape, agent.node))
    for plugin, routes in agent.plugin_routes.items():
        for route in routes:
            path = f"/plugins/{plugin}/{route.path.lstrip('/')}".removesuffix("/")
            app.add_routes([web.RouteDef(route.method, path, route.handler, route.kwargs)])
    return app


def _own_operations(agent: Agent) -> list[Operation]:
    has_store = agent.providers.store is not None
    own = operations_of(
        SandboxRoutes(agent.node, agent.creator, agent.orchestrator, has_store),
        HistoryRoutes(agent.orchestrator, agent.endings, agent.events),
        SnapshotRoutes(agent.orchestrator, agent.names, agent.resolver, agent.node.sizes, has_store),
        NodeRoutes(agent.node, agent.orchestrator),
    )
    return [*own, *agent.provider_operations]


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
