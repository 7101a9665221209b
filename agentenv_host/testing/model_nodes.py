"""A node with sandboxes that are only records, and as much of the API as a cluster's suite needs."""

import asyncio
import json
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.api.replies import Error
from agentenv_host.plugin.cluster import Cluster, Names, Node, Parcel, Resident
from agentenv_host.plugin.errors import AgentenvError, ConflictError, NotFoundError
from agentenv_host.plugin.placement import Candidate, Placing
from agentenv_host.plugin.sandboxes import Ending
from agentenv_host.state.ids import new_id

API_KEY = {"X-API-Key": "key"}


class ModelNode(Node):
    platform = "model"
    drained = False
    cluster: Cluster

    def __init__(self, node_id: str) -> None:
        self.id = node_id
        self.sandboxes: dict[str, Resident] = {}
        self.endings: dict[str, Ending] = {}
        self.templates: dict[str, str] = {}
        self.resume_count = self.adoption_count = 0
        self.may_adopt = asyncio.Event()
        self.may_adopt.set()
        self._cluster_id = ""
        self._turn = asyncio.Lock()

    def change(self, sandbox_id: str, **fields: object) -> None:
        self.sandboxes[sandbox_id] = replace(self.sandboxes[sandbox_id], **fields)  # type: ignore[arg-type]
        self.cluster.notice(sandbox_id)

    def sandbox_ids(self) -> Collection[str]:
        return list(self.sandboxes)

    def resident(self, sandbox_id: str) -> Resident | None:
        return self.sandboxes.get(sandbox_id)

    async def can_release(self, sandbox_id: str) -> bool:
        return sandbox_id in self.sandboxes and self.sandboxes[sandbox_id].state == "paused"

    async def release(self, sandbox_id: str) -> None:
        async with self._turn:
            if await self.can_release(sandbox_id):
                self.change(sandbox_id, released=True)
                record = json.dumps(vars(self.sandboxes[sandbox_id]))
                await self.cluster.offer(sandbox_id, Parcel(record, (), self.platform))

    async def adopt(self, parcel: Parcel) -> None:
        self.adoption_count += 1
        await self.may_adopt.wait()
        async with self._turn:
            sandbox = Resident(**json.loads(parcel.record))
            self.sandboxes[sandbox.sandbox_id] = sandbox

    async def give_up(self, sandbox_id: str, ending: Ending | None) -> None:
        async with self._turn:
            if self.sandboxes.pop(sandbox_id, None) and ending:
                self.endings[sandbox_id] = ending

    async def ending_of(self, sandbox_id: str) -> Ending | None:
        return self.endings.get(sandbox_id)

    async def remember(self, sandbox_id: str, template: str, started_at: float, ending: Ending) -> None:
        self.endings[sandbox_id] = ending

    async def introduce(self, cluster_id: str) -> Names | None:
        return None if cluster_id == self._cluster_id else self.templates

    async def joined(self, cluster_id: str) -> None:
        self._cluster_id = cluster_id

    async def mirror(self, names: Names, *, complete: bool) -> None:
        merged = {**({} if complete else self.templates), **names}
        self.templates = {name: text for name, text in merged.items() if text}

    async def candidacy(self, placing: Placing) -> Candidate:
        return Candidate(self.id, len(self.sandboxes), 1 << 30, 0, None)

    def rank(self, placing: Placing, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        return sorted(candidates, key=lambda candidate: candidate.vm_count)

    def signer(self, method: str, path: str) -> str | None:
        raise AssertionError("a model has no guests")

    def app(self) -> web.Application:
        @web.middleware
        async def intercept(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self.cluster.intercept(request, handler)

        @web.middleware
        async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not (API_KEY.items() <= request.headers.items() or self.cluster.is_from_a_peer(request)):
                raise web.HTTPUnauthorized
            try:
                return await self.cluster.handle(request, handler)
            except AgentenvError as error:
                return Error.of(error).response()

        app = web.Application(middlewares=[intercept, gate])
        app.router.add_post("/sandboxes", self._create)
        app.router.add_get("/sandboxes/{id}", self._get)
        app.router.add_post("/sandboxes/{id}/resume", self._resume)
        return app

    async def _create(self, request: web.Request) -> web.Response:
        sandbox_id = new_id()
        sandbox = self.sandboxes[sandbox_id] = Resident(sandbox_id, "base", time.time(), "passing", False)
        await self.cluster.admit([sandbox])
        self.change(sandbox_id, state="running")
        return web.json_response({"sandboxID": sandbox_id}, status=201)

    async def _get(self, request: web.Request) -> web.Response:
        return web.json_response({"clientID": self.id, "state": self._named(request.match_info["id"]).state})

    async def _resume(self, request: web.Request) -> web.Response:
        await self.resume_moved(request.match_info["id"], 0)
        return web.json_response({}, status=201)

    async def resume_moved(self, sandbox_id: str, timeout_s: int) -> None:
        async with self._turn:
            if (sandbox := self._named(sandbox_id)).state != "paused":
                raise ConflictError("it is running")
            self.change(sandbox.sandbox_id, state="passing")
            try:
                for step in (self.cluster.lock, self.cluster.claim) if sandbox.released else ():
                    await step(sandbox.sandbox_id)
            except AgentenvError:
                self.change(sandbox.sandbox_id, state="paused")
                raise
            self.change(sandbox.sandbox_id, state="running", released=False)
            self.resume_count += 1

    def _named(self, sandbox_id: str) -> Resident:
        if not (sandbox := self.resident(sandbox_id)):
            ending = self.endings.get(sandbox_id)
            raise NotFoundError(ending.reason if ending else "unknown")
        return sandbox
