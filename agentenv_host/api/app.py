"""The application: the API behind its keys."""

import functools
import logging
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.agent.wiring import Agent
from agentenv_host.api import dispatch, openapi, prometheus
from agentenv_host.api.authentication import Authenticator
from agentenv_host.api.history_routes import HistoryRoutes
from agentenv_host.api.node_routes import NodeRoutes
from agentenv_host.api.plugin_calls import LocalSandboxes
from agentenv_host.api.replies import Error
from agentenv_host.api.sandbox_routes import SandboxRoutes
from agentenv_host.api.snapshot_routes import SnapshotRoutes
from agentenv_host.plugin.callers import ADMINISTRATOR, ANONYMOUS, Access, Caller, acting_as
from agentenv_host.plugin.errors import AgentenvError, CapacityError, DeniedError
from agentenv_host.plugin.operations import Operation, operations_of

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 1 << 20
OPEN_PATHS = ("/health", "/openapi.json")


def make_app(agent: Agent, api_key: Callable[[], str]) -> web.Application:
    sandboxes = LocalSandboxes(agent.node, agent.creator, agent.orchestrator, agent.names, agent.envd_of, agent.events)
    idempotency = agent.idempotency(sandboxes)
    operations = [*_own_operations(agent), *agent.plugin_operations(sandboxes), *operations_of(idempotency)]
    operations.sort(key=lambda each: each.path.endswith("{id:.+}"))  # which would match all that is under it
    cluster, authenticator = agent.providers.cluster, Authenticator(api_key, agent.quotas.policies)
    rules: dict[web.AbstractRoute, Access | None] = {}

    async def serve(caller: Caller, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A route that states no rule is the administrator's. A path that has no route gets its 404."""
        is_for_teams = rules.get(request.match_info.route) in (Access.TEAM, Access.OPEN)
        if not (caller.is_admin or is_for_teams or request.match_info.http_exception):
            raise DeniedError(f"only the administrator may {request.method} {request.path[:200]!r}")
        if cluster and not cluster.knows_teams and caller not in (ADMINISTRATOR, ANONYMOUS):
            raise DeniedError("this cluster's provider does not know teams", hint="use the administrator's key")
        with acting_as(caller):
            return await (cluster.handle(request, handler) if cluster else handler(request))

    @web.middleware
    async def intercept(request: web.Request, handler: Handler) -> web.StreamResponse:
        return await (cluster.intercept(request, handler) if cluster else handler(request))

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if cluster and cluster.is_from_a_peer(request):  # which has audited it
            return await _errors_as_json(request, serve(cluster.caller_of(request), request, handler))
        caller, response = ANONYMOUS, None

        async def authenticate_and_serve() -> web.StreamResponse:
            nonlocal caller
            if rules.get(request.match_info.route) is not Access.OPEN and request.path not in OPEN_PATHS:
                caller = await authenticator.caller_of(request)
            return await serve(caller, request, handler)

        try:
            response = await _errors_as_json(request, authenticate_and_serve())
        except web.HTTPException as success:
            response = success
            raise
        finally:
            for policy in agent.quotas.policies:
                policy.audit(caller, request, response)
        return response

    async def document(request: web.Request) -> web.Response:
        return web.json_response(openapi.document(operations))

    app = web.Application(middlewares=[intercept, gate], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/health", _health), web.get("/openapi.json", document)])
    rules |= dict.fromkeys(app.router.routes(), Access.OPEN)
    for each in operations:
        handler = functools.partial(dispatch.handle, agent.node.registry, agent.quotas, idempotency, each)
        rules |= dict.fromkeys(app.add_routes([web.route(each.method, each.path, handler)]), each.access)
    app.router.add_get("/metrics", functools.partial(prometheus.scrape, agent.node, agent.quotas.policies))
    for plugin, routes in agent.plugin_routes.items():
        for route in routes:
            path = f"/plugins/{plugin}/{route.path.lstrip('/')}".removesuffix("/")
            app.add_routes([web.RouteDef(route.method, path, route.handler, route.kwargs)])
    return app


def _own_operations(agent: Agent) -> list[Operation]:
    has_store = agent.providers.store is not None
    own = operations_of(
        SandboxRoutes(agent.node, agent.creator, agent.forker, agent.orchestrator, has_store),
        HistoryRoutes(agent.orchestrator, agent.endings, agent.events),
        SnapshotRoutes(agent.orchestrator, agent.names, agent.resolver, agent.node.sizes, has_store),
        NodeRoutes(agent.node, agent.orchestrator),
    )
    return [*own, *agent.provider_operations, *(op for policy in agent.quotas.policies for op in policy.operations())]


async def _errors_as_json(request: web.Request, serving: Awaitable[web.StreamResponse]) -> web.StreamResponse:
    try:
        return await serving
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
