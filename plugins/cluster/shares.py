"""Starts this node's shares of other nodes' forks. `forks` is the parent's side, and describes the protocol."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web
from pydantic import BaseModel

from agentenv_host.plugin.cluster import Fork, Node, RemoteChild
from agentenv_host.plugin.errors import AgentenvError, DeniedError, NotFoundError, UnavailableError, WorkloadError
from agentenv_host.plugin.tasks import Tasks
from agentenv_plugins.cluster.peers import Peers
from agentenv_plugins.cluster.view import View

OFFER, OUTCOMES, COMMIT, STATUS = (f"/cluster/forks/{step}" for step in ("offer", "outcomes", "commit", "status"))
POLL_S = 1


class Offer(BaseModel):
    share_id: str
    origin: str
    """The id of the parent's node."""
    fork: Fork
    most: int


class Outcomes(BaseModel):
    """A child that has failed for any other reason is left out, so that another node is asked for it."""

    started: list[RemoteChild]
    denied: list[str]
    broken: list[str]

    @classmethod
    def of(cls, outcomes: Sequence[RemoteChild | AgentenvError]) -> Self:
        return cls(
            started=[each for each in outcomes if isinstance(each, RemoteChild)],
            denied=[str(each) for each in outcomes if isinstance(each, DeniedError)],
            broken=[str(each) for each in outcomes if isinstance(each, WorkloadError)],
        )

    def unpacked(self) -> list[RemoteChild | AgentenvError]:
        return [*self.started, *map(DeniedError, self.denied), *map(WorkloadError, self.broken)]


@dataclass
class _Share:
    work: asyncio.Task[None] = field(init=False)
    outcomes: asyncio.Future[Outcomes] = field(default_factory=asyncio.Future)
    is_committed: asyncio.Future[bool] = field(default_factory=asyncio.Future)

    def decide(self, *, commit: bool) -> None:
        if not self.is_committed.done():
            self.is_committed.set_result(commit)


class Shares:
    def __init__(self, view: View, peers: Peers, node: Node, lost_after_s: float) -> None:
        self._view = view
        self._peers = peers
        self._node = node
        self._lost_after_s = lost_after_s
        self._shares: dict[str, _Share] = {}
        self._watchers = Tasks()

    async def answer_offer(self, request: web.Request) -> web.Response:
        async def confirm(outcomes: Sequence[RemoteChild | AgentenvError]) -> None:
            share.outcomes.set_result(Outcomes.of(outcomes))
            if not await share.is_committed:
                raise UnavailableError(f"node {offer.origin} has not committed its fork")

        offer = Offer.model_validate_json(await request.read())
        if count := self._node.room_for(offer.fork, offer.most):
            share = self._shares[offer.share_id] = _Share()
            share.work = asyncio.create_task(self._node.start_children(offer.fork, count, confirm))
            self._watchers.start(self._watch(offer, share))
        return web.json_response(count)

    async def answer_outcomes(self, request: web.Request) -> web.Response:
        share = await self._named(request)
        awaited: list[asyncio.Future[Any]] = [share.outcomes, share.work]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if share.work.done():
            share.work.result()
        return web.json_response(text=share.outcomes.result().model_dump_json())

    async def answer_commit(self, request: web.Request) -> web.Response:
        (share := await self._named(request)).decide(commit=True)
        await asyncio.shield(share.work)
        return web.Response(status=204)

    async def close(self) -> None:
        for share in self._shares.values():
            share.decide(commit=False)
        await asyncio.gather(*self._watchers)

    async def _named(self, request: web.Request) -> _Share:
        if not (share := self._shares.get(await request.json())):
            raise NotFoundError("it has undone its share of the fork, or has restarted")
        return share

    async def _watch(self, offer: Offer, share: _Share) -> None:
        """Undoes the share if the parent's node has dropped it, has restarted, or has been silent for too long."""
        heard_at = time.monotonic()
        while not (await asyncio.wait([share.is_committed], timeout=POLL_S))[0]:
            with suppress(UnavailableError):
                if origin := self._view.members.get(offer.origin):
                    if (await self._peers.ask(origin, "POST", STATUS, offer.share_id)).status == 404:
                        break
                    heard_at = time.monotonic()
            if time.monotonic() > heard_at + self._lost_after_s:
                break
        share.decide(commit=False)
        await asyncio.gather(share.work, return_exceptions=True)
        del self._shares[offer.share_id]
