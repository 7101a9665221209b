"""Picks a node for a create, a resume or a move off a drained node, and sends the request there."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import TypeAdapter

from agentenv_host.plugin.cluster import Node, Parcel
from agentenv_host.plugin.errors import (
    HOST_IS_FULL,
    AgentenvError,
    CapacityError,
    ConflictError,
    InvalidError,
    MovedError,
    UnavailableError,
)
from agentenv_host.plugin.placement import Candidate, Placing
from agentenv_plugins.cluster.moves import Moves
from agentenv_plugins.cluster.ownership import Ownership
from agentenv_plugins.cluster.peers import Peers, json_of
from agentenv_plugins.cluster.placement import Placer
from agentenv_plugins.cluster.sandbox_table import Row, SandboxTable, moved
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.session import Session
from agentenv_plugins.cluster.settings import ClusterSettings

NODE_HEADER = "Agentenv-Node"
"""Names the node on which to create or resume: its id, or `self`."""
CANDIDACY, TAKE = "/cluster/candidacy", "/cluster/take/"
PARALLEL_MOVES = 8
POLL_S = 0.05

_NO_FORWARDING = {NODE_HEADER: "self"}
_REFUSALS = (409, 429, 503)
_PLACING, _CANDIDATE = TypeAdapter(Placing), TypeAdapter(Candidate)

Attempt = Callable[[Member], Awaitable[web.StreamResponse]]


class Dispatcher:
    def __init__(
        self,
        settings: ClusterSettings,
        timeout_scale: float,
        session: Session,
        table: SandboxTable,
        ownership: Ownership,
        peers: Peers,
        moves: Moves,
        node: Node,
    ) -> None:
        self._session = session
        self._table = table
        self._ownership = ownership
        self._peers = peers
        self._moves = moves
        self._node = node
        self._store_timeout_s = settings.store_timeout_s * timeout_scale
        self.placer = Placer(settings.candidates, self._ask, node.rank, timeout_scale)

    async def answer_candidacy(self, request: web.Request) -> web.Response:
        candidate = await self._node.candidacy(_PLACING.validate_json(await request.read()))
        return web.json_response(dataclasses.asdict(candidate))

    async def answer_take(self, sandbox_id: str) -> web.Response:
        async with self._ownership.taking(sandbox_id):
            return web.Response(status=204)

    async def create(self, request: web.Request, here: Handler) -> web.StreamResponse:
        async def attempt(member: Member) -> web.StreamResponse:
            if member.id != self._node.id:
                return await self._peers.relay(member, request, _NO_FORWARDING)
            await self._session.catch_up()
            return await here(request)

        self._session.require()
        if member := self.named_in(request):
            return await attempt(member)
        body = await json_body(request)
        metadata = body.get("metadata") or {}
        try:
            template = body.get("templateID", body.get("image"))
            placing = _PLACING.validate_json(
                json.dumps({"action": "create", "template": template, "metadata": metadata})
            )
        except ValueError:
            return await here(request)  # the local handler reports what is invalid
        return await self._place(placing, None, self._node.id, attempt)

    async def resume(self, row: Row, request: web.Request, here: Handler) -> web.StreamResponse:
        """Resumes a stored sandbox, on the node that the request names or else on the best one."""

        async def attempt(member: Member) -> web.StreamResponse:
            if member.id != self._node.id:
                return await self._peers.relay(member, request, _NO_FORWARDING)
            async with self._moves.resuming(row.sandbox_id):
                return await here(request)

        owner = self._session.view.members.get(row.entry.node) if row.entry else None
        if owner and owner.drained and await self._moves.wait_at(owner.id, row.sandbox_id):
            raise moved(row.sandbox_id)  # it was not paused by a client, and keeps the timeout that it had
        if member := self.named_in(request):
            return await attempt(member)
        return await self._place_stored(row, attempt, anywhere=(await json_body(request)).get("memory") is False)

    async def evacuate(self, timeouts_s: Mapping[str, int | None]) -> list[str]:
        semaphore, deadline = asyncio.Semaphore(PARALLEL_MOVES), time.monotonic() + self._store_timeout_s

        async def move(sandbox_id: str, timeout_s: int | None) -> str | None:
            async def attempt(member: Member) -> web.Response:
                if timeout_s and not member.runs_first_release:
                    return await self._moves.resume_on(member, sandbox_id, timeout_s)
                path = f"/sandboxes/{sandbox_id}/resume" if timeout_s else TAKE + sandbox_id
                return await self._peers.send(
                    member, "POST", path, json.dumps({"timeout": timeout_s}).encode(), _NO_FORWARDING
                )

            try:
                while self._node.resident(sandbox_id) and sandbox_id not in self._ownership.offered:
                    self._session.require()
                    if time.monotonic() > deadline:
                        raise UnavailableError("it has not reached the snapshot store")
                    await asyncio.sleep(POLL_S)
                async with semaphore:
                    row = await self._table.read(sandbox_id)
                    if not row.entry or row.entry.node != self._node.id:
                        return None
                    if (reply := await self._place_stored(row, attempt, anywhere=not timeout_s)).status < 300:
                        return None
                    problem = json_of(reply)["message"]
            except AgentenvError as error:
                problem = str(error)
            return None if await self._has_left(sandbox_id) else f"{sandbox_id} stays paused: {problem}"

        return list(filter(None, await asyncio.gather(*(move(*pair) for pair in timeouts_s.items()))))

    def named_in(self, request: web.Request) -> Member | None:
        if (name := request.headers.get(NODE_HEADER)) is None:
            return None
        if not (member := self._session.view.members.get(self._node.id if name == "self" else name)):
            hint = "if that node is down, leave the header out"
            raise InvalidError(f"{NODE_HEADER} names no node of the cluster: {name[:64]!r}", hint=hint)
        return member

    async def _has_left(self, sandbox_id: str) -> bool:
        """Whether it runs elsewhere or has ended, as when a client's request has overtaken its move."""
        try:
            entry = (await self._table.read(sandbox_id)).entry
        except UnavailableError:
            return False
        return not entry or (entry.node != self._node.id and entry.state == "running")

    async def _place_stored(self, row: Row, attempt: Attempt, *, anywhere: bool) -> web.StreamResponse:
        assert row.entry
        parcel = await self._table.parcel(row.sandbox_id)
        placing = Placing("resume", row.entry.template, layers=parcel.layers)
        return await self._place(placing, None if anywhere else parcel, row.entry.node, attempt)

    async def _place(
        self, placing: Placing, parcel: Parcel | None, likely: str, attempt: Attempt
    ) -> web.StreamResponse:
        """Tries nodes best first. A refusal has no side effects, so the next is tried; the last one is returned."""
        me, everyone = self._node.id, self._session.view.members.values()
        if not (compatible := [member for member in everyone if not parcel or member.can_restore(parcel)]):
            hint = 'send "memory": false to boot from its disk, as after a power cut'
            made_by = f"{parcel and parcel.platform}, with the same processor flags and a kernel at least as new"
            raise ConflictError(f"no node of the cluster runs what made the snapshot: {made_by}", hint=hint)
        undrained = [member for member in compatible if not (self._node.drained if member.id == me else member.drained)]
        refusal: web.StreamResponse | AgentenvError = CapacityError(f"{HOST_IS_FULL}: no node will take it")
        async with aclosing(self.placer.choices(placing, undrained, likely)) as choices:
            async for member in choices:
                try:
                    with self.placer.sending_to(member):
                        refusal = await attempt(member)
                    if refusal.status not in _REFUSALS:
                        break
                except MovedError:
                    raise
                except (CapacityError, ConflictError, UnavailableError) as error:
                    refusal = error
        if isinstance(refusal, AgentenvError):
            raise refusal
        return refusal

    async def _ask(self, member: Member, placing: Placing) -> Candidate:
        if member.id == self._node.id:
            return await self._node.candidacy(placing)
        reply = await self._peers.ask(member, "POST", CANDIDACY, dataclasses.asdict(placing))
        if reply.status != 200:
            raise UnavailableError(f"node {member.id} answered {reply.status}")
        return _CANDIDATE.validate_python(json_of(reply))


async def json_body(request: web.Request) -> dict[str, object]:
    """The body as a JSON object, or {} if it is not one. The node that serves the request reports that error."""
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}
