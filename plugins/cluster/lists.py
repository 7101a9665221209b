"""Cluster-wide lists, merged from those of the nodes."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.plugin.errors import InvalidError, NotFoundError, UnavailableError
from agentenv_host.plugin.pages import DEFAULT_PAGE, MAX_PAGE, token_after
from agentenv_plugins.cluster.fan_out import FanOut, Part, changed
from agentenv_plugins.cluster.peers import Peers, json_of
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.view import View

SPARE_ITEMS = 4
NODES_AT_ONCE = 16


def _time(field: str) -> Callable[[Any], float]:
    return lambda item: datetime.fromisoformat(item[field]).timestamp()


@dataclass(frozen=True)
class _Order:
    time: str
    key: str
    newest_first: bool = True

    def position(self, item: Any) -> tuple[float, str]:
        return _time(self.time)(item), item[self.key]

    def precedes(self, first: Any, second: Any) -> bool:
        one, other = self.position(first), self.position(second)
        return one > other if self.newest_first else one < other

    def merged(self, parts: Iterable[Part]) -> list[Any]:
        items = [item for part in parts for item in part.content]
        # A sandbox that has just moved may still be listed, as paused, by its old node.
        by_key = {item[self.key]: item for item in sorted(items, key=lambda item: item.get("state") != "paused")}
        return sorted(by_key.values(), key=self.position, reverse=self.newest_first)

    def page(self, parts: list[Part], limit: int) -> tuple[list[Any], str | None]:
        page = (ordered := self.merged(parts))[:limit]
        has_more = len(ordered) > limit or any(part.next_token for part in parts)
        return page, token_after(*self.position(page[-1])) if has_more else None


_BUILDS = _Order("createdAt", "buildID")


class Lists:
    """This node's own part comes first, which validates the query."""

    def __init__(self, view: View, peers: Peers, node_id: str) -> None:
        self._view = view
        self._peers = peers
        self._me = node_id

    async def sandboxes(self, request: web.Request, here: Handler) -> web.Response:
        if (order := request.query.get("order")) == "node":
            return await self._node_by_node(request, here)
        return await self._in_order(request, here, _Order("startedAt", "sandboxID", newest_first=order != "asc"))

    async def running_sandboxes(self, request: web.Request, here: Handler) -> web.Response:
        fan_out, items = await self._unpaged(request, here)
        return fan_out.reply(sorted(items, key=_time("startedAt"), reverse=True))

    async def endings(self, request: web.Request, here: Handler) -> web.Response:
        return await self._in_order(request, here, _Order("endedAt", "sandboxID"))

    async def events(self, request: web.Request, here: Handler) -> web.Response:
        fan_out, items = await self._unpaged(request, here)
        return fan_out.reply(sorted(items, key=_time("timestamp"))[: _limit(request, MAX_PAGE)])

    async def snapshots(self, request: web.Request, here: Handler) -> web.Response:
        """For a search by metadata, which only the node that took a snapshot has."""
        return await self._in_order(request, here, _Order("createdAt", "snapshotID"))

    async def jobs(self, request: web.Request, here: Handler) -> web.Response:
        return await self._in_order(request, here, _BUILDS)

    async def builds(self, request: web.Request, here: Handler) -> web.StreamResponse:
        fan_out, parts = await self._from_any(request, here)
        return fan_out.reply(*_BUILDS.page(parts, _limit(request)))

    async def template(self, request: web.Request, here: Handler) -> web.Response:
        """With the builds of all nodes."""
        fan_out, parts = await self._from_any(request, here)
        builds, token = _BUILDS.page([Part(each.content["builds"], each.next_token) for each in parts], _limit(request))
        described = max(parts, key=lambda each: each.content["cpuCount"])  # a node without its manifest says 0
        return fan_out.reply(described.content | {"builds": builds}, token)

    async def nodes(self, request: web.Request, here: Handler) -> web.Response:
        async def described(member: Member) -> Any:
            try:
                reply = await (here(request) if member.id == self._me else self._peers.ask(member, "GET", "/nodes"))
            except UnavailableError:
                reply = None
            found = json_of(reply)[0] if reply is not None and reply.status == 200 else {"status": "unreachable"}
            return {"id": member.id, **found, "url": member.url, "labels": member.labels}

        members = sorted(self._view.loaded_members().values(), key=lambda member: member.id)
        return web.json_response(await asyncio.gather(*map(described, members)))

    async def _in_order(self, request: web.Request, here: Handler, order: _Order) -> web.Response:
        """Each node is asked for about its share of the page, and for more only if the page may have more of its."""
        ours, fan_out, limit = Part.of(await here(request)), self._fan_out(request), _limit(request)
        parts = {member.id: Part([], request.query.get("nextToken")) for member in fan_out.others}
        wanted, count = fan_out.others, 2 * limit // (len(parts) + 1) + SPARE_ITEMS
        while wanted:
            changes = ({"limit": min(count, limit), "nextToken": parts[each.id].next_token} for each in wanted)
            for member, more in zip(wanted, await asyncio.gather(*map(fan_out.ask, wanted, changes)), strict=True):
                more = more or Part([], None)  # noqa: PLW2901
                parts[member.id] = Part(parts[member.id].content + more.content, more.next_token)
            last = order.merged([ours, *parts.values()])[limit - 1 : limit]
            wanted = [
                member
                for member in fan_out.others
                if (part := parts[member.id]).next_token and (not last or order.precedes(part.content[-1], last[0]))
            ]
            count *= 4
        return fan_out.reply(*order.page([ours, *parts.values()], limit))

    async def _node_by_node(self, request: web.Request, here: Handler) -> web.Response:
        """A page asks only the nodes that fill it. Its token is a node's id, a dot, and any token of that node's."""

        async def ask(node_id: str, limit: int) -> Part | None:
            changes = {"order": None, "limit": limit, "nextToken": inner_token or None if node_id == first else None}
            if node_id != self._me:
                return await fan_out.ask(others[node_id], changes)
            return Part.of(await here(request.clone(rel_url=changed(request.rel_url, changes))))

        first, dot, inner_token = request.query.get("nextToken", "").partition(".")
        if first and not dot:
            raise InvalidError("bad request query: nextToken is not one of a list with order=node")
        # So that a bad query is refused as such, and not taken for a silent node.
        await here(request.clone(rel_url=changed(request.rel_url, {"nextToken": inner_token or None})))
        fan_out, limit, items = self._fan_out(request), _limit(request), list[Any]()
        others = {member.id: member for member in fan_out.others}
        left, at_once = sorted(each for each in (self._me, *others) if each >= first), 1
        while left and len(items) < limit:
            batch, room = left[:at_once], limit - len(items)
            for node_id, part in zip(batch, await asyncio.gather(*(ask(each, room) for each in batch)), strict=True):
                if part and len(items) + len(part.content) > limit:
                    break  # it is asked again, for what there is room for
                items += part.content if part else []
                if part and part.next_token:
                    return fan_out.reply(items, f"{node_id}.{part.next_token}")
                left.pop(0)
            at_once = min(2 * at_once, NODES_AT_ONCE)
        return fan_out.reply(items, f"{left[0]}." if left else None)

    async def _unpaged(self, request: web.Request, here: Handler) -> tuple[FanOut, list[Any]]:
        ours, fan_out = Part.of(await here(request)), self._fan_out(request)
        return fan_out, [item for part in (ours, *await fan_out.ask_all()) for item in part.content]

    async def _from_any(self, request: web.Request, here: Handler) -> tuple[FanOut, list[Part]]:
        """Of the nodes that know what it names."""
        fan_out = self._fan_out(request)
        try:
            return fan_out, [Part.of(await here(request)), *await fan_out.ask_all()]
        except NotFoundError:
            if theirs := await fan_out.ask_all():
                return fan_out, theirs
            fan_out.refuse_if_incomplete()
            raise

    def _fan_out(self, request: web.Request) -> FanOut:
        return FanOut(self._view, self._peers, self._me, request)


def _limit(request: web.Request, default: int = DEFAULT_PAGE) -> int:
    """The local handler has already validated it."""
    return int(float(request.query.get("limit") or default))
