"""The plugin on a real database, behind its real routes, and receivers on loopback."""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from agentenv_host.api import dispatch
from agentenv_host.plugin.callers import Caller, acting_as, current_caller
from agentenv_host.plugin.errors import AgentenvError, HostError, UnavailableError, status_of
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.outbox import LifecycleEvent
from agentenv_host.plugin.sandboxes import Summary
from agentenv_host.state.database import open_database
from agentenv_plugins.events.outbox import EventOutbox
from agentenv_plugins.events.settings import EventSettings
from tests.hosts.host import TIMEOUT_SCALE


class Node(Nodes):
    def __init__(self, name, database, cluster):
        self.me, self.database, self._cluster = name, database, cluster
        self.is_down = self.is_given_up = False
        self._running = AsyncExitStack()

    async def restart(self, store=None, **settings):
        await self.stop()
        self.settings = EventSettings(**{"allowed_ranges": ["127.0.0.1/32"]} | settings)
        host = SimpleNamespace(settings=lambda _: self.settings, timeout_scale=TIMEOUT_SCALE)
        self.outbox = EventOutbox(host, self.database, store)
        await self.outbox.start()
        self._running.push_async_callback(self.outbox.stop)
        application = web.Application()
        for each in self.outbox.operations(self if store else None):
            application.router.add_route(each.method, each.path, partial(self._serve, each))
        self._client = await self._running.enter_async_context(TestClient(TestServer(application)))

    async def stop(self):
        await self._running.aclose()

    async def _serve(self, operation, request):
        with acting_as(Caller(team := request.headers["Team"], is_admin=team == "default")):
            try:
                return await dispatch._serve(operation, request)
            except AgentenvError as error:
                return web.json_response({"message": str(error)}, status=status_of(error))

    async def api(self, method, path, body=None, team="red"):
        async with self._client.request(method, path, json=body, headers={"Team": team}) as reply:
            text = await reply.text()
        return SimpleNamespace(status=reply.status, text=text, body=json.loads(text or "null"), headers=reply.headers)

    async def happen(self, *sandbox_ids, kind="created", team="red", metadata=None):
        summaries = [Summary(each, "running", "base", metadata or {}, 1, 512, team=team) for each in sandbox_ids]
        writes = [self.outbox.write(LifecycleEvent(kind, summary, time.time())) for summary in summaries]
        await self.database.run(lambda db: [write(db) for write in writes], durable=False)

    def ids(self):
        return list(self._cluster)

    def is_lost(self, node_id):
        return self._cluster[node_id].is_given_up

    async def call(self, node_id, method, path, body=None):
        if self._cluster[node_id].is_down:
            raise UnavailableError("it is down")
        reply = await self._cluster[node_id].api(method, path, body, current_caller().team)
        if reply.status >= 400:
            raise HostError(reply.body["message"])
        return reply.body


@pytest.fixture
async def make_node(tmp_path):
    cluster = {}
    async with AsyncExitStack() as stack:

        async def make(name, store=None, **settings):
            (tmp_path / name).mkdir()
            cluster[name] = node = Node(name, await stack.enter_async_context(open_database(tmp_path / name)), cluster)
            stack.push_async_callback(node.stop)
            await node.restart(store, **settings)
            return node

        yield make


@pytest.fixture
async def node(make_node):
    return await make_node("a")


class Receiver:
    def __init__(self):
        self.requests = []
        self.answer = lambda request: web.Response()

    async def handle(self, request):
        self.requests.append(SimpleNamespace(path=request.path, headers=request.headers, body=await request.read()))
        answer = self.answer(request)
        return await answer if asyncio.iscoroutine(answer) else answer

    def sandbox_ids(self):
        return [json.loads(request.body)["sandbox_id"] for request in self.requests]


@pytest.fixture
async def make_receiver():
    async with AsyncExitStack() as stack:

        async def make(address="127.0.0.1", **options):
            application, receiver = web.Application(), Receiver()
            application.router.add_route("*", "/{path:.*}", receiver.handle)
            await (server := TestServer(application, host=address)).start_server(**options)
            stack.push_async_callback(server.close)
            receiver.url, receiver.port = str(server.make_url("/")), server.port
            return receiver

        yield make


@pytest.fixture
async def receiver(make_receiver):
    return await make_receiver()


@pytest.fixture
def until():
    async def wait(condition):
        async with asyncio.timeout(20 * TIMEOUT_SCALE):
            while not (found := await result if asyncio.iscoroutine(result := condition()) else result):
                await asyncio.sleep(0.01)
        return found

    return wait
