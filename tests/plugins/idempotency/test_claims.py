"""Two nodes serve one key, with a dictionary in the place of etcd."""

import asyncio
import json
from contextlib import AsyncExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from agentenv_host.plugin.errors import CapacityError, ConflictError, UnavailableError
from agentenv_host.plugin.idempotency import Made, write_for
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.state.database import open_database
from agentenv_plugins.idempotency.hooks import agentenv_idempotency
from agentenv_plugins.idempotency.settings import IdempotencySettings


class Node(Nodes):
    def __init__(self, name, cluster, database):
        self.me, self._cluster, self._database = name, cluster, database
        self.is_cut_off = self.is_given_up = False
        self.has_made, self.may_reply = asyncio.Event(), asyncio.Event()
        self.may_reply.set()
        self.restart()

    def restart(self):
        host = SimpleNamespace(settings=lambda _: IdempotencySettings())
        self.plugin = agentenv_idempotency(host, self._database, None, self)

    async def create(self, body=b"{}", error=None):
        async def serve():
            if error:
                raise error
            self._cluster.sandboxes.append(sandbox_id := f"{self.me}{len(self._cluster.sandboxes)}")
            await self._database.run(write_for(Made([sandbox_id])))
            self.has_made.set()
            await self.may_reply.wait()
            return web.json_response(sandbox_id, status=201)

        request = make_mocked_request("POST", "/sandboxes", {"Idempotency-Key": "key"})
        request.read = AsyncMock(return_value=body)
        return json.loads((await self.plugin.once(request, serve)).body)

    async def begin_create(self):
        """It stops between making the sandbox and replying."""
        self.may_reply.clear()
        task = asyncio.create_task(self.create())
        await self.has_made.wait()
        return task

    def is_lost(self, node_id):
        return self._cluster.nodes[node_id].is_given_up

    async def call(self, node_id, method, path, body=None):
        (node := self._cluster.nodes[node_id]).check_link()
        if method == "DELETE":
            self._cluster.sandboxes.remove(path.split("/")[2])
        else:
            await node.plugin.settle(SimpleNamespace(id=path.split("/")[2]))

    async def read(self, name):
        self.check_link()
        return self._cluster.values.get(name)

    async def swap(self, name, old, new, kept_s):
        if is_as_read := await self.read(name) == old:
            self._cluster.values[name] = new
        return is_as_read

    def check_link(self):
        if self.is_cut_off:
            raise UnavailableError("cut off")


@pytest.fixture
async def cluster(tmp_path_factory):
    cluster = SimpleNamespace(nodes={}, values={}, sandboxes=[])
    async with AsyncExitStack() as stack:
        for name in "ab":
            database = await stack.enter_async_context(open_database(tmp_path_factory.mktemp(name)))
            cluster.nodes[name] = Node(name, cluster, database)
        yield cluster


async def test_a_retry_waits_for_the_node_that_is_serving_the_key(cluster):
    a, b = cluster.nodes.values()
    first = await a.begin_create()
    with pytest.raises(ConflictError):
        await b.create(b'{"timeout": 1}')
    retry = asyncio.create_task(b.create())
    await asyncio.sleep(0.01)
    assert not retry.done()
    a.may_reply.set()
    assert [await first, await retry, cluster.sandboxes] == ["a0", "a0", ["a0"]]


async def test_a_refusal_lets_another_node_serve_it(cluster):
    a, b = cluster.nodes.values()
    with pytest.raises(CapacityError):
        await a.create(error=CapacityError("full"))
    assert [await b.create(), await a.create()] == ["b0", "b0"]


async def test_a_node_that_crashed_undoes_its_half_before_another_serves_it(cluster):
    a, b = cluster.nodes.values()
    first = await a.begin_create()
    for task in (first, *a.plugin._under_way.values()):
        task.cancel()
    a.is_cut_off = True
    with pytest.raises(UnavailableError):
        await b.create()
    a.restart()
    a.is_cut_off = False
    assert [await b.create(), cluster.sandboxes] == ["b0", ["b0"]]


async def test_a_reply_that_etcd_missed_is_shared_when_a_retry_asks(cluster):
    a, b = cluster.nodes.values()
    first = await a.begin_create()
    a.is_cut_off = True
    a.may_reply.set()
    assert await first == "a0"
    a.is_cut_off = False
    assert [await b.create(), cluster.sandboxes] == ["a0", ["a0"]]


async def test_a_reply_outlives_its_node(cluster):
    a, b = cluster.nodes.values()
    assert await a.create() == "a0"
    a.is_cut_off = a.is_given_up = True
    assert await b.create() == "a0"


async def test_a_node_that_was_taken_for_lost_gives_way(cluster):
    a, b = cluster.nodes.values()
    first = await a.begin_create()
    a.is_given_up = True
    assert await b.create() == "b1"
    a.may_reply.set()
    assert [await first, cluster.sandboxes] == ["b1", ["b1"]]
