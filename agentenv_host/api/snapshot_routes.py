"""The routes that make, list and delete snapshots."""

from aiohttp import web

from agentenv_host.agent import Agent
from agentenv_host.api import bodies, queries, replies


class SnapshotRoutes:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/sandboxes/{id}/snapshots", self.create),
            web.get("/snapshots", self.search),
            web.get("/snapshots/{id:.+}", self.get),
            web.delete("/templates/{id:.+}", self.delete),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await bodies.parse(request, bodies.TakeSnapshot)
        template, captured = await self._agent.orchestrator.snapshot(
            request.match_info["id"], body.name, memory=body.memory
        )
        return web.json_response(replies.snapshot(template), status=201, headers=replies.capture_headers(captured))

    async def search(self, request: web.Request) -> web.Response:
        page = queries.parse(request, queries.SnapshotPage)
        templates = await self._agent.names.snapshots(
            sandbox_id=page.sandbox_id, reference=page.name, after=page.next_token, limit=page.limit + 1
        )
        return page.reply(templates, replies.snapshot, lambda t: (t.created_at, t.reference))

    async def get(self, request: web.Request) -> web.Response:
        template = await self._agent.names.get(request.match_info["id"])
        manifest = await self._agent.catalog.manifest(template.snapshot_id)
        return web.json_response(replies.snapshot_detail(template, manifest))

    async def delete(self, request: web.Request) -> web.Response:
        await self._agent.names.delete(request.match_info["id"])
        return web.Response(status=204)
