"""The routes under /sandboxes. SDK 2.45 uses the plain paths and later ones /v2, so some have both."""

from aiohttp import web

from agentenv_host.agent import Agent
from agentenv_host.api import bodies, queries, replies
from agentenv_host.plugin.errors import AgentenvError


class SandboxRoutes:
    def __init__(self, agent: Agent) -> None:
        self._sandboxes = agent.orchestrator
        self._node = agent.tag

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/sandboxes", self.create),
            web.post("/v2/sandboxes", self.create),
            web.get("/v2/sandboxes", self.search),
            web.get("/sandboxes/{id}", self.get),
            web.delete("/sandboxes/{id}", self.kill),
            web.post("/sandboxes/{id}/timeout", self.set_timeout),
            web.post("/sandboxes/{id}/connect", self.connect),
            web.post("/v2/sandboxes/{id}/connect", self.connect),
            web.post("/sandboxes/{id}/resume", self.resume),
            web.post("/sandboxes/{id}/pause", self.pause),
            web.put("/sandboxes/{id}/paused-retention", self.set_paused_retention),
            web.post("/sandboxes/{id}/fork", self.fork),
            web.post("/sandboxes/{id}/rollback", self.roll_back),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.Create)
        record = await self._sandboxes.create(body.creation())
        return web.json_response(replies.connection(record, self._node), status=201)

    async def search(self, request: web.Request) -> web.Response:
        page = queries.parse(request, queries.SandboxPage)
        records = await self._sandboxes.search(page.query())
        return page.reply(records, lambda r: replies.listed(r, self._node), lambda r: (r.started_at, r.id))

    async def get(self, request: web.Request) -> web.Response:
        return web.json_response(replies.detail(self._sandboxes.get(request.match_info["id"]), self._node))

    async def kill(self, request: web.Request) -> web.Response:
        await self._sandboxes.kill(request.match_info["id"])
        return web.Response(status=204)

    async def set_timeout(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.SetTimeout)
        await self._sandboxes.set_timeout(request.match_info["id"], body.timeout)
        return web.Response(status=204)

    async def connect(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.Connect)
        record, resumed = await self._sandboxes.connect(request.match_info["id"], body.timeout, body.start())
        return web.json_response(replies.connection(record, self._node), status=201 if resumed else 200)

    async def resume(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.Connect)
        record = await self._sandboxes.resume(request.match_info["id"], body.timeout, body.start())
        return web.json_response(replies.connection(record, self._node), status=201)

    async def pause(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.Pause)
        captured = await self._sandboxes.pause(
            request.match_info["id"], memory=body.memory, require_healthy=body.require_healthy_guest
        )
        return web.Response(status=204, headers=replies.capture_headers(captured))

    async def set_paused_retention(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.SetRetention)
        await self._sandboxes.set_paused_retention(request.match_info["id"], body.paused_retention_seconds)
        return web.Response(status=204)

    async def fork(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.Fork)
        children, captured = await self._sandboxes.fork(request.match_info["id"], body.count, body.timeout)
        outcomes = [
            {"error": replies.error(replies.status_of(child), str(child))}
            if isinstance(child, AgentenvError)
            else {"sandbox": replies.connection(child, self._node)}
            for child in children
        ]
        return web.json_response(outcomes, status=201, headers=replies.capture_headers(captured))

    async def roll_back(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.Rollback)
        await self._sandboxes.roll_back(request.match_info["id"], body.snapshot_id, boot=not body.memory)
        return web.Response(status=204)
