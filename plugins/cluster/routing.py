"""Routes each API or guest request to the node that should serve it."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.plugin.callers import Caller, acting_as, current_caller
from agentenv_host.plugin.cluster import Node
from agentenv_host.plugin.errors import CapacityError, MovedError, UnavailableError
from agentenv_host.plugin.idempotency import KEY_HEADER
from agentenv_host.plugin.proxy import Peer
from agentenv_plugins.cluster.dispatch import CANDIDACY, NODE_HEADER, TAKE, Dispatcher, json_body
from agentenv_plugins.cluster.failover import Failover
from agentenv_plugins.cluster.lists import Lists
from agentenv_plugins.cluster.locator import Locator
from agentenv_plugins.cluster.moves import Moves
from agentenv_plugins.cluster.overflow import store_if_full
from agentenv_plugins.cluster.peers import AS_CLIENT_HEADER, BrokenOffError, Peers, json_of
from agentenv_plugins.cluster.placement import preferred_node
from agentenv_plugins.cluster.sandbox_table import Row, SandboxTable
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.session import Session

ATTEMPTS = 3
STORED_WITHIN_S = 45
POLL_S = 0.1
SIGNER = "/cluster/signer"

_SANDBOX_ID = re.compile(r"[a-z0-9]{20}")
_SANDBOX = re.compile(rf"(?:/v2)?/sandboxes/({_SANDBOX_ID.pattern})(?:/(.+))?")
_WITHOUT_TEMPLATES = ("connect", "fork", "pause", "refreshes", "resume", "timeout")
_CREATES = ("/sandboxes", "/v2/sandboxes", "/sandboxes-cold")
_IDEMPOTENT = re.compile("|".join((*_CREATES, r"/sandboxes/\w+/(?:fork|snapshots)")))
_STREAMED_BUILDS = ("/templates/contexts", "/templates/compose")
_BY_NODE = re.compile(r"/nodes/(\w{8})(?:/.+)?|(?:/v2)?/templates/.+/builds/(\w{8})-[\w-]{27}(?:/status|/logs)?")
_FILES, _BUILDS = re.compile(r"/templates/(.+)/files/\w+"), re.compile(r"/templates/(?!aliases/).+/builds")
_TEMPLATES = re.compile(r"(?:/v\d)?/(?:templates|snapshots)(?:/.*)?")


@dataclass
class RequestRouter:
    node: Node
    session: Session
    table: SandboxTable
    failover: Failover
    dispatcher: Dispatcher
    moves: Moves
    peers: Peers
    lists: Lists
    locator: Locator
    timeout_scale: float

    async def for_guest(self, sandbox_id: str | None, method: str, path: str, proof: str) -> Peer | None:
        hops = self.peers.hops_of(proof, "open", method, path)
        if sandbox_id is None:
            owner = None if hops else await self._signer(method, path)
        else:
            await self.moves.wait(sandbox_id)
            owner = await self._owner(sandbox_id, hops) if _SANDBOX_ID.fullmatch(sandbox_id) else None
        return self.peers.proxy_peer(owner, method, path, hops) if owner else None

    async def for_api(self, request: web.Request, here: Handler) -> web.StreamResponse:
        try:
            return await self._route(request, here)
        except BrokenOffError as error:
            if KEY_HEADER in request.headers and _IDEMPOTENT.fullmatch(request.path):  # the SDKs retry after a 503
                raise UnavailableError(error.message, hint="send it again with the same key") from error
            raise

    async def _route(self, request: web.Request, here: Handler) -> web.StreamResponse:
        path, is_relayed = request.path, self.peers.hops(request)
        if named := _SANDBOX.fullmatch(path):
            await self.moves.wait(named[1])
            with self.moves.serving(named[1]):
                for _ in range(ATTEMPTS - 1):
                    with suppress(MovedError):
                        return await self._for_sandbox(named[1], named[2], request, here)
                return await self._for_sandbox(named[1], named[2], request, here)
        if request.method == "POST" and path in _CREATES:
            return await self.dispatcher.create(request, here)
        if is_relayed and path == CANDIDACY:
            return await self.dispatcher.answer_candidacy(request)
        if is_relayed and path.startswith(TAKE):
            return await self.dispatcher.answer_take(path.removeprefix(TAKE))
        if is_relayed and path == SIGNER:
            return web.Response(status=204 if self.node.signer(*await request.json()) else 404)
        if not is_relayed:
            if request.method == "GET" and (merged := self._list_at(request)):
                return await merged(request, here)
            if path.startswith("/uploads/") and (member := self._other(request.query.get("node"))):
                return await self.peers.stream(member, request, "open")
            if member := await self._responsible_node(request):
                if path in _STREAMED_BUILDS:
                    return await self.peers.stream(member, request, "api")
                return await self.peers.relay(member, request)
        if _TEMPLATES.fullmatch(path) and not path.endswith("/status"):
            await self.session.catch_up()
        resource = request.match_info.route.resource
        if not is_relayed and request.method == "GET" and resource and resource.canonical == "/templates/{id}":
            return await self.lists.template(request, here)
        return await here(request)

    async def _for_sandbox(
        self, sandbox_id: str, action: str | None, request: web.Request, here: Handler
    ) -> web.StreamResponse:
        is_placed = (
            NODE_HEADER in request.headers or AS_CLIENT_HEADER in request.headers or not self.peers.hops(request)
        )
        may_resume = request.method == "POST" and action in ("connect", "resume")
        if may_resume and NODE_HEADER not in request.headers:
            is_placed |= await store_if_full(sandbox_id, self.node, self.session, self.table, self.timeout_scale)
        if may_resume and is_placed and (row := await self._if_stored(sandbox_id, request)):
            return await self.dispatcher.resume(row, request, here)
        if owner := await self._owner(
            sandbox_id, self.peers.hops(request), killing=request.method == "DELETE" and not action
        ):
            try:
                return await self.peers.relay(owner, request)
            finally:
                if request.method != "GET" and action in (None, "pause"):  # after which it may turn up anywhere
                    self.locator.forget(sandbox_id)
        # A plugin's route may name a template too.
        if (request.method == "POST" and action not in _WITHOUT_TEMPLATES) or "since" in request.query:
            await self.session.catch_up()
        return await here(request)

    async def _if_stored(self, sandbox_id: str, request: web.Request) -> Row | None:
        """The sandbox's row, if it is stored. When the request names another node, waits for a paused one's upload."""
        resident = self.node.resident(sandbox_id)
        if not self.session.connected.is_set() or (
            resident and not resident.released and NODE_HEADER not in request.headers
        ):
            return None
        wanted, deadline = self.dispatcher.named_in(request), time.monotonic() + STORED_WITHIN_S * self.timeout_scale
        while entry := (row := await self.table.read(sandbox_id)).entry:
            if not current_caller().may_reach(entry.team):
                break
            if entry.state == "stored":
                return row
            if not wanted or wanted.id == entry.node or not await self._is_paused(sandbox_id, entry.node):
                break
            if time.monotonic() > deadline:
                raise UnavailableError(f"sandbox {sandbox_id} is not in the snapshot store yet", hint="try again")
            await asyncio.sleep(POLL_S)
        return None

    async def _is_paused(self, sandbox_id: str, node_id: str) -> bool:
        """Asks the owning node, since a pause returns before etcd is updated. That also asks for its upload."""
        if member := self._other(node_id):
            reply = await self.peers.ask(member, "GET", f"/sandboxes/{sandbox_id}?waitForStored={POLL_S}")
            return reply.status == 200 and json_of(reply)["state"] == "paused"
        self.node.request_upload(sandbox_id)
        return bool((resident := self.node.resident(sandbox_id)) and resident.state == "paused")

    async def _owner(self, sandbox_id: str, hops: int, *, killing: bool = False) -> Member | None:
        """The node that owns the sandbox. None means this one, which also answers for unknown ids."""
        resident = self.node.resident(sandbox_id)
        if resident and not resident.released:
            return None
        # For a relayed request, ask etcd: what we remember may be as stale as what the sender does.
        if not (resident or hops) and (member := self.locator.remembered(sandbox_id)):
            return member
        try:
            row = await self.table.read(sandbox_id)
        except UnavailableError:
            if resident or await self.node.ending_of(sandbox_id):
                return None
            if not hops and (member := await self.locator.search(sandbox_id)):
                return member
            raise
        self.locator.forget(sandbox_id)
        if (known := row.entry or row.tombstone) and not current_caller().may_reach(known.team):
            return None  # and nothing is failed over for a stranger
        if entry := row.entry:
            if entry.node != self.node.id and not self._other(entry.node):
                await self.failover.fail_over(row, killing=killing)
                if killing and entry.state == "paused":
                    raise web.HTTPNoContent
            elif entry.state == "running":
                self.locator.remember(sandbox_id, entry.node)
            return self._other(entry.node)
        if resident:  # it ended elsewhere while this node was out of the cluster
            await self.node.give_up(sandbox_id, row.tombstone.ending if row.tombstone else None)
        if (tombstone := row.tombstone) and not await self.node.ending_of(sandbox_id):
            if not hops and (member := self._other(tombstone.node)):
                return member
            with acting_as(Caller(tombstone.team)):
                await self.node.remember(sandbox_id, tombstone.template, tombstone.started_at, tombstone.ending)
        return None

    async def _signer(self, method: str, path: str) -> Member | None:
        """Asks all other nodes who signed a URL, since only the node that holds the sandbox's token can verify it."""
        others = [member for member in self.session.view.members.values() if member.id != self.node.id]
        probes = (self.peers.ask(member, "POST", SIGNER, [method, path]) for member in others)
        failure: BaseException | None = None
        for member, reply in zip(others, await asyncio.gather(*probes, return_exceptions=True), strict=True):
            if isinstance(reply, BaseException):
                failure = reply
            elif reply.status == 204:
                return member
            elif reply.status == 429:
                failure = CapacityError(f"node {member.id} has had too many wrong signatures", hint="try again later")
        if failure:
            raise failure
        return None

    async def _responsible_node(self, request: web.Request) -> Member | None:
        """The other node, if any, that serves a per-node route, a job, or a request that prepares a build.

        Builds are assigned by template name, so that those of one template share a cache.
        """
        if named := _BY_NODE.fullmatch(request.path):
            return self._other(named[1] or named[2])
        if named := _FILES.fullmatch(request.path):
            name = named[1]
        elif request.method == "POST" and request.path in _STREAMED_BUILDS:
            name = request.query.get("name", "").partition(":")[0]
        elif request.path == "/v3/templates":
            name = str((await json_body(request)).get("name")).partition(":")[0]
        else:
            return None
        builders = [member for member in self.session.view.members.values() if not member.drained]
        return self._other(preferred_node(name, builders).id) if builders else None

    def _list_at(self, request: web.Request) -> Callable[[web.Request, Handler], Awaitable[web.StreamResponse]] | None:
        lists, path = self.lists, request.path
        if path == "/snapshots" and request.query.get("metadata"):
            return lists.snapshots
        fixed = {
            "/sandboxes": lists.running_sandboxes,
            "/v2/sandboxes": lists.sandboxes,
            "/endings": lists.endings,
            "/events": lists.events,
            "/builds": lists.jobs,
            "/nodes": lists.nodes,
        }
        return lists.builds if _BUILDS.fullmatch(path) else fixed.get(path)

    def _other(self, node_id: str | None) -> Member | None:
        return self.session.view.members.get(node_id or "") if node_id != self.node.id else None
