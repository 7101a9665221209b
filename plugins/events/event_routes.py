"""The routes under /events/sandboxes.

A page is made in two steps, so that a deep offset moves no more than numbers: each node gives the positions of its
first events, and then the bodies of those that fall in the page.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.operations import Body, Call, operation
from agentenv_host.plugin.pages import Page
from agentenv_plugins.events.event_table import EventTable, Selection
from agentenv_plugins.events.payload import TYPES, EventType
from agentenv_plugins.events.peers import Peers

MAX_LIMIT = 100
MAX_OFFSET = 10_000
POSITIONS_PATH, BODIES_PATH = "/events/node/positions", "/events/node/bodies"

BodyT = TypeVar("BodyT", bound=Body)
ReplyT = TypeVar("ReplyT")
Position = Annotated[int, Field(ge=0, lt=1 << 62)]


class StoredEvent(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    id: str
    version: str
    type: str
    timestamp: datetime
    event_data: dict[str, Any]
    sandbox_id: str
    sandbox_execution_id: str
    sandbox_template_id: str
    sandbox_build_id: str
    sandbox_team_id: str


class EventPage(Page):
    offset: int = Field(default=0, ge=0, le=MAX_OFFSET)
    limit: int = Field(default=10, ge=1, le=MAX_LIMIT)
    order_asc: bool = False
    types: Annotated[set[EventType], BeforeValidator(lambda text: text.split(","))] = Field(default=set())

    def last_seen_on(self, node_id: str) -> int | None:
        """Events of the same microsecond are in the order of their nodes' ids."""
        if not self.next_token:
            return None
        position, on_node = self.next_token
        is_tie_unseen = node_id > on_node if self.order_asc else node_id < on_node
        return int(min(max(1, position), 1 << 61)) + is_tie_unseen * (-1 if self.order_asc else 1)


class WantedPositions(Body):
    model_config = ConfigDict(populate_by_name=True)
    sandbox_id: str | None = None
    types: tuple[EventType, ...] = Field(default=TYPES, min_length=1, max_length=len(TYPES))
    oldest_first: bool = False
    after: Position | None = None
    limit: int = Field(ge=1, le=MAX_OFFSET + MAX_LIMIT + 1)


class WantedBodies(Body):
    positions: list[Position] = Field(max_length=MAX_LIMIT)


@dataclass(frozen=True)
class EventRoutes:
    _table: EventTable
    _peers: Peers

    @operation("GET", "/events/sandboxes", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: EventPage) -> list[StoredEvent]:
        """List the team's lifecycle events, newest first. The header X-Next-Token leads to the next page."""
        return await self._page(call, query, None)

    @operation("GET", "/events/sandboxes/{id}", status=200, access=Access.TEAM)
    async def of_sandbox(self, call: Call, query: EventPage) -> list[StoredEvent]:
        """List those of one sandbox, which may have ended."""
        found = await self._page(call, query, call.id)
        if not (found or await self._merged(call, EventPage(limit=1), call.id)):
            raise NotFoundError(f"no event of sandbox {call.id[:64]!r} is kept")
        return found

    @operation("POST", POSITIONS_PATH, status=200, access=Access.TEAM)
    async def positions(self, call: Call, body: WantedPositions) -> list[int]:
        """For the nodes of a cluster: the positions of this node's events."""
        team = None if body.sandbox_id and call.caller.is_admin else call.caller.team
        wanted = Selection(team, body.sandbox_id or None, body.types, body.oldest_first, body.after)
        return await self._table.positions(wanted, body.limit)

    @operation("POST", BODIES_PATH, status=200, access=Access.TEAM)
    async def bodies(self, call: Call, body: WantedBodies) -> dict[int, dict[str, Any]]:
        """For the nodes of a cluster: this node's events at those positions."""
        found = await self._table.bodies(None if call.caller.is_admin else call.caller.team, body.positions)
        return {position: json.loads(text) for position, text in found.items()}

    async def _page(self, call: Call, query: EventPage, sandbox_id: str | None) -> list[StoredEvent]:
        page = query.cut((await self._merged(call, query, sandbox_id))[query.offset :], call.headers, lambda each: each)

        async def bodies_on(node_id: str) -> dict[tuple[int, str], StoredEvent]:
            wanted = WantedBodies(positions=[position for position, holder in page if holder == node_id])
            found = await self._ask(call, node_id, BODIES_PATH, self.bodies, wanted)
            return {(int(position), node_id): StoredEvent.model_validate(body) for position, body in found.items()}

        parts = await asyncio.gather(*map(bodies_on, {node_id for _, node_id in page}))
        events = {place: event for part in parts for place, event in part.items()}
        return [events[place] for place in page if place in events]

    async def _merged(self, call: Call, query: EventPage, sandbox_id: str | None) -> Sequence[tuple[int, str]]:
        """Each event's position and node, up to the first one past the page."""

        async def positions_on(node_id: str) -> list[tuple[int, str]]:
            wanted = WantedPositions(
                sandbox_id=sandbox_id,
                types=tuple(query.types) or TYPES,
                oldest_first=query.order_asc,
                after=query.last_seen_on(node_id),
                limit=query.offset + query.limit + 1,
            )
            return [(each, node_id) for each in await self._ask(call, node_id, POSITIONS_PATH, self.positions, wanted)]

        parts = await asyncio.gather(*map(positions_on, [self._peers.me, *self._peers.others()]))
        return sorted((each for part in parts for each in part), reverse=not query.order_asc)

    async def _ask(
        self, call: Call, node_id: str, path: str, here: Callable[[Call, BodyT], Awaitable[ReplyT]], body: BodyT
    ) -> ReplyT:
        if node_id == self._peers.me:
            return await here(call, body)
        reply: ReplyT = await self._peers.post(node_id, path, body.model_dump(by_alias=True))
        return reply
