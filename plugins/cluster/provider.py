"""The cluster provider, which wires the plugin's parts together."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.plugin.callers import Caller
from agentenv_host.plugin.cluster import Cluster, Fork, Names, Node, Parcel, Resident, Spread
from agentenv_host.plugin.config_file import AgentSettings
from agentenv_host.plugin.errors import InvalidError, UnavailableError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.placement import Placing
from agentenv_host.plugin.proxy import Peer
from agentenv_plugins.cluster import moves, shares
from agentenv_plugins.cluster.dispatch import Dispatcher
from agentenv_plugins.cluster.failover import Failover
from agentenv_plugins.cluster.forks import Forks
from agentenv_plugins.cluster.lists import Lists
from agentenv_plugins.cluster.locator import Locator
from agentenv_plugins.cluster.nodes import EtcdNodes
from agentenv_plugins.cluster.nonces import Nonces
from agentenv_plugins.cluster.ownership import Ownership
from agentenv_plugins.cluster.peers import Peers, caller_of
from agentenv_plugins.cluster.removal import Removal
from agentenv_plugins.cluster.routing import RequestRouter
from agentenv_plugins.cluster.sandbox_table import SandboxTable
from agentenv_plugins.cluster.session import Session
from agentenv_plugins.cluster.settings import ClusterSettings
from agentenv_plugins.cluster.signed_calls import SignedCalls


class EtcdCluster(Cluster):
    name = "etcd"
    knows_teams = True

    def __init__(self, settings: ClusterSettings, host: Host) -> None:
        if settings.mutual_tls and not ((tls := host.settings(AgentSettings).tls) and tls.client_authority):
            raise InvalidError("cluster.mutual_tls needs agent.tls.client_authority")
        self._home, self._runtime = host.home, host.runtime
        self._settings = settings
        self._scale = host.timeout_scale
        self._exit = AsyncExitStack()
        self._ownership: Ownership | None = None

    @property
    def has_peers(self) -> bool:
        if not (self._ownership and self._session.connected.is_set()):
            return False
        return any(each.id != self.nodes.me and not each.drained for each in self._session.view.members.values())

    async def join(self, node: Node) -> None:
        settings, scale = self._settings, self._scale
        session = self._session = Session(settings, scale, node, self._home)
        self._exit.push_async_callback(session.etcd.close)
        peers = self._peers = Peers(settings, scale, session.view, node.id)
        self._exit.push_async_callback(peers.close)
        self._signed_calls = SignedCalls(peers.signer, Nonces(self._runtime / "nonces"), node.id, settings.mutual_tls)
        table = self._table = SandboxTable(session, node.id, settings.endings_kept_s)
        ownership = self._ownership = Ownership(session, table, node)
        failover, lists = Failover(session, table, ownership, node), Lists(session.view, peers, node.id)
        mover = self._moves = moves.Moves(session.view, ownership, peers, node, scale)
        dispatcher = self._dispatcher = Dispatcher(settings, scale, session, table, ownership, peers, mover, node)
        locator = Locator(session.view, peers, node.id)
        self._router = RequestRouter(node, session, table, failover, dispatcher, mover, peers, lists, locator, scale)
        self.nodes = EtcdNodes(settings, session, peers, node.id)
        self.nodes.removal = Removal(session, table, failover, node)

        forks = self._forks = Forks(session.view, table, peers, dispatcher.placer, node.id)
        own_shares = shares.Shares(session.view, peers, node, settings.lost_after_s)
        self._for_peers: dict[str, Handler] = {
            shares.OFFER: own_shares.answer_offer,
            shares.OUTCOMES: own_shares.answer_outcomes,
            shares.COMMIT: own_shares.answer_commit,
            shares.STATUS: forks.answer_status,
            moves.RESUME: mover.answer_resume,
            moves.WAIT: mover.answer_wait,
        }

        for part in (session, ownership, failover):
            self._exit.push_async_callback(asyncio.wait, [work := asyncio.create_task(part.run_forever())])
            self._exit.callback(work.cancel)
        for close in (mover.close, forks.close, own_shares.close):
            self._exit.push_async_callback(close)
        with suppress(TimeoutError):  # so that its first requests are not refused
            await asyncio.wait_for(session.connected.wait(), settings.timeout_s * scale)

    async def leave(self) -> None:
        self._ownership = None
        await self._exit.aclose()

    async def intercept(self, request: web.Request, serve: Handler) -> web.StreamResponse:
        return await self._signed_calls.serve(request, serve)

    def is_from_a_peer(self, request: web.Request) -> bool:
        return bool(self._peers.hops(request))

    def caller_of(self, request: web.Request) -> Caller:
        return caller_of(request)

    async def handle(self, request: web.Request, here: Handler) -> web.StreamResponse:
        if (answer := self._for_peers.get(request.path)) and self.is_from_a_peer(request):
            return await answer(request)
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

    def spreading(
        self, fork: Fork, placing: Placing, upload: Callable[[], Awaitable[None]]
    ) -> AbstractAsyncContextManager[Spread]:
        self._as_member()
        return self._forks.spreading(fork, placing, upload)

    def holding_requests(self, sandbox_id: str) -> AbstractAsyncContextManager[None]:
        return self._moves.leaving(sandbox_id)

    async def evacuate(self, timeouts_s: Mapping[str, int | None]) -> list[str]:
        return await self._dispatcher.evacuate(timeouts_s)

    def _as_member(self) -> Ownership:
        if not self._ownership:
            raise UnavailableError("this node is starting or stopping")
        return self._ownership
