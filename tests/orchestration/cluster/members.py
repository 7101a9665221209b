"""Real agents on in-memory providers, which share a real etcd and a folder. They run in real time, on loopback."""

import asyncio
import json
import socket
import time
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from aiohttp import ClientSession, ClientTimeout, web

from agentenv_host.agent.wiring import open_agent
from agentenv_host.api.app import make_app
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.manifest import Defaults, Manifest
from agentenv_host.plugin.templates import BASE, DEFAULT_TAG, Template
from agentenv_host.state.config import load_config
from agentenv_host.vm.guest_files import VERSION_FILE
from agentenv_plugins.cluster import hooks as cluster
from agentenv_plugins.idempotency import hooks as idempotency
from agentenv_plugins.s3 import hooks as s3
from agentenv_plugins.teams import hooks as teams
from agentenv_plugins.volumes import hooks as volumes
from tests.hosts.host import TIMEOUT_SCALE
from tests.orchestration.api import KEY, Answer
from tests.orchestration.in_memory.blocks import BLOCKS_PER_MIB, Image
from tests.orchestration.in_memory.guest import KERNEL
from tests.orchestration.in_memory.plugin import InMemoryPlugin
from tests.orchestration.in_memory.state import HostState
from tests.orchestration.in_memory.storage import InMemoryStorage
from tests.orchestration.simulation import CONFIG

PATIENCE_S = 20 * TIMEOUT_SCALE
current_host = ContextVar("current_host")
"""That of the agent which the task belongs to."""


async def until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (await found if asyncio.iscoroutine(found := condition()) else found):
        assert time.monotonic() < deadline, f"still waiting until {what}"
        await asyncio.sleep(0.02)


@dataclass
class Fault:
    """Of the next request with that path, whose connection is closed before or after it is served."""

    path: str
    is_served: bool


class Member:
    def __init__(self, folder, store, cluster_settings):
        folder.mkdir()
        self.host, self.faults = HostState(), []
        self.plugin = InMemoryPlugin(self.host)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = "http://{}:{}".format(*self._listener.getsockname())
        settings = {f"cluster.{key}": value for key, value in (cluster_settings | {"url": self.url}).items()}
        settings |= {"folder.path": str(store), "capacity.max_wait_s": 0, "agent.timeout_scale": TIMEOUT_SCALE}
        (folder / "config.toml").write_text(CONFIG + "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        self._plugins = PluginManager([self.plugin, *map(_named_apart, (cluster, s3, teams, volumes, idempotency))])
        environment = {"AGENTENV_CONFIG": f"{folder}/config.toml", "AGENTENV_HOME": f"{folder}/home"}
        self.config = load_config(self._plugins.settings(), environment)

    def configure(self, table, **settings):
        self.config.tables[table] = self.config.tables[table].model_copy(update=settings)

    @asynccontextmanager
    async def running(self):
        async def serve():
            current_host.set(self.host)
            async with open_agent(self.config, self._plugins) as self.agent, AsyncExitStack() as undo:
                self.id = self.agent.node.id
                await self._set_up()
                (app := make_app(self.agent, lambda: KEY)).middlewares.insert(0, self._inject_faults)
                await (runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)).setup()
                undo.push_async_callback(runner.cleanup)
                await web.SockSite(runner, self._listener).start()
                started.set_result(None)
                await stopping.wait()

        started, stopping, serving = asyncio.Future(), asyncio.Event(), asyncio.create_task(serve())
        try:
            await asyncio.wait([started, serving], return_when=asyncio.FIRST_COMPLETED)
            assert started.done()  # or else `serving` raises below
            async with ClientSession(
                self.url, headers={"X-API-Key": KEY}, timeout=ClientTimeout(PATIENCE_S)
            ) as self._client:
                yield self
        finally:
            stopping.set()
            await serving

    async def _set_up(self):
        agent, storage = self.agent, InMemoryStorage(self.host)
        (folder := agent.guests.folder / "latest").mkdir(parents=True)
        (folder / "kernel").write_text(KERNEL)
        (folder / VERSION_FILE).touch()
        await agent.guests.replace("latest", storage.store("tools", Image(1, {})))
        async with agent.catalog.lease() as lease:
            manifest = Manifest(
                layer_format=storage.layer_format,
                size=self.config.sandboxes.size(),
                disk_mib=1,
                defaults=Defaults(user="user"),
                image=(storage.store(await lease.new_layer_id(), Image.of_values(BLOCKS_PER_MIB, {0: 1 << 40})),),
            )
            await agent.names.assign(Template(BASE, DEFAULT_TAG, (await lease.add(lambda _: manifest)).id, recipe=BASE))

    @web.middleware
    async def _inject_faults(self, request, handler):
        if not (fault := next((each for each in self.faults if each.path == request.path), None)):
            return await handler(request)
        self.faults.remove(fault)
        if fault.is_served:
            await handler(request)
        request.transport.abort()
        return web.Response()

    # As a client.

    async def call(self, method, path, body=None, headers=None):
        async with self._client.request(method, path, json=body, headers=headers) as reply:
            return Answer(reply.status, json.loads(await reply.read() or "null"), reply.headers)

    async def ok(self, *arguments):
        answer = await self.call(*arguments)
        assert answer.status < 300, answer.body
        return answer.body

    async def create(self, headers=None, **fields):
        """On this node. Its guest then holds something of its own."""
        body, headers = {"templateID": BASE, "timeout": 3600} | fields, {"Agentenv-Node": "self"} | (headers or {})
        sandbox_id = (await self.ok("POST", "/sandboxes", body, headers))["sandboxID"]
        self.guest_of(sandbox_id).write(1, int(sandbox_id, 36) % (1 << 60))
        return sandbox_id

    # Looking.

    def guest_of(self, sandbox_id):
        return self.host.vmm_in(self.agent.node.registry.find(sandbox_id).vm.slot.number).guest

    def states(self):
        return {summary.sandbox_id: summary.state for summary in self.agent.node.registry.summaries()}

    @property
    def vm_count(self):
        return len(self.host.live_vmms())


def _named_apart(hooks):
    """Plugins are named after their types."""
    vars(plugin := type(hooks.__name__, (), {})()).update(vars(hooks))
    return plugin
