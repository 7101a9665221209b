"""The cluster provider, which wires the plugin's parts together."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.plugin.callers import Caller
from agentenv_host.plugin.cluster import Cluster, Names, Node, Parcel, Resident
from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.proxy import Peer
from agentenv_plugins.cluster.dispatch import Dispatcher
from agentenv_plugins.cluster.failover import Failover
from agentenv_plugins.cluster.lists import Lists
from agentenv_plugins.cluster.nodes import EtcdNodes
from agentenv_plugins.cluster.ownership import Ownership
from agentenv_plugins.cluster.peers import Peers, caller_of
from agentenv_plugins.cluster.routing import RequestRouter
from agentenv_plugins.cluster.sandbox_table import SandboxTable
from agentenv_plugins.cluster.session import Session
from agentenv_plugins.cluster.settings import ClusterSettings


class EtcdCluster(Cluster):
    name = "etcd"
    knows_teams = True

    def __init__(self, settings: ClusterSettings, host: Host) -> None:
        self._home = host.home
        self._settings = settings
        self._scale = host.timeout_scale
        self._exit = AsyncExitStack()
        self._ownership: Ownership | None = None

    async def join(self, node: Node) -> None:
        settings, scale = self._settings, self._scale
        session = self._session = Session(settings, scale, node, self._home)
        self._exit.push_async_callback(session.etcd.close)
        peers = self._peers = Peers(settings, scale, session.view, node.id)
        self._exit.push_async_callback(peers.close)
        table = self._table = SandboxTable(session, node.id, settings.endings_kept_s)
        ownership = self._ownership = Ownership(session, table, node)
        failover, lists = Failover(session, table, ownership, node), Lists(session.view, peers, node.id)
        dispatcher = self._dispatcher = Dispatcher(settings, scale, session, table, ownership, peers, node)
        self._router = RequestRouter(node, session, table, failover, dispatcher, peers, lists, scale)
        self.nodes = EtcdNodes(session, peers, node.id)

        for part in (session, ownership, failover):
            self._exit.push_async_callback(asyncio.wait, [work := asyncio.create_task(part.run_forever())])
            self._exit.callback(work.cancel)
        with suppress(TimeoutError):  # so that its first requests are not refused
            await asyncio.wait_for(session.connected.wait(), settings.timeout_s * scale)

    async def leave(self) -> None:
        self._ownership = None
        await self._exit.aclose()

    def is_from_a_peer(self, request: web.Request) -> bool:
        return bool(self._peers.hops(request))

    def caller_of(self, request: web.Request) -> Caller:
        return caller_of(request)

    async def handle(self, request: web.Request, here: Handler) -> web.StreamResponse:
        return await self._router.for_api(request, here)

    async def peer_for(self, sandbox_id: str | None, method: str, path: str, proof: str) -> Peer | None:
        return await self._router.for_guest(sandbox_id, method, path, proof)

    def notice(self, sandbox_id: str) -> None:
        if self._ownership:  # otherwise the next join reconciles every sandbox
            self._ownership.notice(sandbox_id)

    async def admit(self, sandboxes: Sequence[Resident]) -> None:
        self._as_member()
        await self._table.admit(sandboxes)

    async def offer(self, sandbox_id: str, parcel: Parcel) -> None:
        await self._as_member().mark(sandbox_id, "stored", parcel)

    def is_offered(self, sandbox_id: str) -> bool:
        return bool(self._ownership and sandbox_id in self._ownership.offered)

    async def lock(self, sandbox_id: str) -> None:
        await self._as_member().mark(sandbox_id, "locked")

    async def claim(self, sandbox_id: str) -> None:
        await self._as_member().mark(sandbox_id, "running")

    async def rename(self, names: Names) -> None:
        self._as_member()
        await self._session.rename(names)

    async def evacuate(self, timeouts_s: Mapping[str, int | None]) -> list[str]:
        return await self._dispatcher.evacuate(timeouts_s)

    def _as_member(self) -> Ownership:
        if not self._ownership:
            raise UnavailableError("this node is starting or stopping")
        return self._ownership
