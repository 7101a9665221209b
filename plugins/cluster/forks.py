"""Spreads a fork's children over other nodes, by two-phase commit. This is the parent's side; `shares` is the other.

A *share* is the children that one node is asked for. That node starts them without recording them, and undoes them
unless the share is committed. So whichever of the two nodes fails, no child runs on that the client was not told of.
"""

import asyncio
import json
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web

from agentenv_host.plugin.cluster import Fork, RemoteChild, Spread
from agentenv_host.plugin.errors import AgentenvError, UnavailableError
from agentenv_host.plugin.placement import Placing
from agentenv_host.plugin.tasks import Tasks
from agentenv_plugins.cluster import shares
from agentenv_plugins.cluster.peers import Peers, json_of
from agentenv_plugins.cluster.placement import Placer
from agentenv_plugins.cluster.sandbox_table import SandboxTable
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.view import View

log = logging.getLogger(__name__)

RETRY_S = 1

Outcome = RemoteChild | AgentenvError


class Forks:
    def __init__(self, view: View, table: SandboxTable, peers: Peers, placer: Placer, node_id: str) -> None:
        self._view = view
        self._table = table
        self._peers = peers
        self._placer = placer
        self._me = node_id
        self._open: dict[_Spread, asyncio.Event] = {}
        self._kills = Tasks()

    @asynccontextmanager
    async def spreading(
        self, fork: Fork, placing: Placing, upload: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Spread]:
        members = [
            member
            for member in self._view.members.values()
            if member.id != self._me and not member.runs_first_release
            if member.can_restore(fork.parent) and not member.drained
        ]
        async with aclosing(self._placer.choices(placing, members, self._me, may_queue=False)) as choices:
            spread = _Spread(self._peers, self._me, fork, choices, upload, self._kill_later)
            self._open[spread] = asyncio.Event()
            try:
                yield spread
            finally:
                self._open.pop(spread).set()

    async def answer_status(self, request: web.Request) -> web.Response:
        share_id = await request.json()
        return web.Response(status=204 if any(share_id in spread.shares for spread in self._open) else 404)

    async def close(self) -> None:
        """Lets the forks that are under way finish."""
        while self._open:
            await next(iter(self._open.values())).wait()
        await self._kills.cancel()

    def _kill_later(self, sandbox_id: str) -> None:
        async def kill() -> None:
            while True:  # until it has gone, or has been reported lost with its node
                with suppress(AgentenvError):
                    if not (entry := (await self._table.read(sandbox_id)).entry):
                        return
                    if member := self._view.members.get(entry.node):
                        await self._peers.ask(member, "DELETE", f"/sandboxes/{sandbox_id}")
                await asyncio.sleep(RETRY_S)

        self._kills.start(kill())


@dataclass
class _Share:
    id: str
    member: Member
    count: int = 0
    """How many its node has room for or, once they have started, has outcomes for."""
    outcomes: Sequence[Outcome] | None = None


@dataclass(eq=False)
class _Spread(Spread):
    _peers: Peers
    _me: str
    _fork: Fork
    _choices: AsyncIterator[Member]
    _upload: Callable[[], Awaitable[None]]
    _kill_later: Callable[[str], None]
    shares: dict[str, _Share] = field(default_factory=dict)
    """A node undoes its share once it learns that the share is not here."""

    async def start(self, count: int) -> Sequence[Outcome]:
        """An offer is answered at once, so the nodes start their shares in parallel."""
        async for member in self._choices:
            try:
                await self._upload()
            except AgentenvError as error:
                log.error("a fork cannot spread, since its snapshot cannot be uploaded: %s", error)
                break
            await self._offer(member, count - self._count)
            if self._count == count:
                await self._await_outcomes()
            if self._count == count:
                break
        await self._await_outcomes()
        return [outcome for share in self.shares.values() for outcome in share.outcomes or ()]

    async def commit(self) -> Sequence[Outcome]:
        committed = await asyncio.gather(*map(self._commit, self.shares.values()))
        return [outcome for outcomes in committed for outcome in outcomes]

    @property
    def _count(self) -> int:
        return sum(share.count for share in self.shares.values())

    async def _offer(self, member: Member, most: int) -> None:
        share = _Share(secrets.token_hex(16), member)
        self.shares[share.id] = share
        offer = shares.Offer(share_id=share.id, origin=self._me, fork=self._fork, most=most)
        try:
            reply = await self._peers.ask(member, "POST", shares.OFFER, offer.model_dump(mode="json"))
            share.count = json_of(_checked(member, reply))
        except AgentenvError as error:
            log.warning("node %s takes none of a fork's children: %s", member.id, error)
        if not share.count:
            del self.shares[share.id]

    async def _await_outcomes(self) -> None:
        async def collect(share: _Share) -> None:
            try:
                reply = await self._call(share, shares.OUTCOMES)
                share.outcomes = shares.Outcomes.model_validate(json_of(reply)).unpacked()
                share.count = len(share.outcomes)
            except AgentenvError as error:
                log.warning("node %s has not started its share of a fork: %s", share.member.id, error)
                del self.shares[share.id]

        await asyncio.gather(*(collect(share) for share in self.shares.values() if share.outcomes is None))

    async def _commit(self, share: _Share) -> Sequence[Outcome]:
        outcomes = list(share.outcomes or ())
        try:
            await self._call(share, shares.COMMIT)
        except AgentenvError as error:
            failure = UnavailableError(f"its node failed as it started: {error.message}", hint="fork again")
            for number, child in enumerate(outcomes):
                if isinstance(child, RemoteChild):  # which that node may have recorded all the same
                    self._kill_later(child.sandbox_id)
                    outcomes[number] = failure
        return outcomes

    async def _call(self, share: _Share, path: str) -> web.Response:
        reply = await self._peers.send(share.member, "POST", path, json.dumps(share.id).encode(), {})
        return _checked(share.member, reply)


def _checked(member: Member, reply: web.Response) -> web.Response:
    if reply.status >= 300:
        raise UnavailableError(f"node {member.id} answered {reply.status}: {json_of(reply)['message']}")
    return reply
