"""Cluster-wide lists, merged from those of all nodes."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from agentenv_host.plugin.errors import NotFoundError, UnavailableError
from agentenv_host.plugin.pages import DEFAULT_PAGE, MAX_PAGE, NEXT_TOKEN, token_after
from agentenv_plugins.cluster.peers import Peers, json_of
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.view import View


def _time(field: str) -> Callable[[Any], float]:
    return lambda item: datetime.fromisoformat(item[field]).timestamp()


class Lists:
    """A list fails if any node does not answer, since a partial one would look complete. /nodes marks that node."""

    def __init__(self, view: View, peers: Peers, node_id: str) -> None:
        self._view = view
        self._peers = peers
        self._me = node_id

    async def sandboxes(self, request: web.Request, here: Handler) -> web.Response:
        replies, newest_first = await self._from_all(request, here), request.query.get("order") != "asc"
        return _merged(request, replies, "startedAt", "sandboxID", newest_first=newest_first)

    async def running_sandboxes(self, request: web.Request, here: Handler) -> web.Response:
        items = [item for reply in await self._from_all(request, here) for item in json_of(reply)]
        return web.json_response(sorted(items, key=_time("startedAt"), reverse=True))

    async def endings(self, request: web.Request, here: Handler) -> web.Response:
        return _merged(request, await self._from_all(request, here), "endedAt", "sandboxID")

    async def events(self, request: web.Request, here: Handler) -> web.Response:
        items = [item for reply in await self._from_all(request, here) for item in json_of(reply)]
        return web.json_response(sorted(items, key=_time("timestamp"))[: _limit(request, MAX_PAGE)])

    async def snapshots(self, request: web.Request, here: Handler) -> web.Response:
        """For a search by metadata, which only the node that took a snapshot has."""
        return _merged(request, await self._from_all(request, here), "createdAt", "snapshotID")

    async def jobs(self, request: web.Request, here: Handler) -> web.Response:
        return _merged(request, await self._from_all(request, here), "createdAt", "buildID")

    async def builds(self, request: web.Request, here: Handler) -> web.StreamResponse:
        return _merged(request, await self._from_any(request, here), "createdAt", "buildID")

    async def template(self, request: web.Request, here: Handler) -> web.Response:
        """With the builds of all nodes."""
        replies = await self._from_any(request, here)
        parts = [web.json_response(json_of(each)["builds"], headers=_token_of(each)) for each in replies]
        page = _merged(request, parts, "createdAt", "buildID")
        described = max(map(json_of, replies), key=lambda each: each["cpuCount"])  # a node without its manifest says 0
        return web.json_response(described | {"builds": json_of(page)}, headers=_token_of(page))

    async def nodes(self, request: web.Request, here: Handler) -> web.Response:
        async def described(member: Member) -> Any:
            try:
                reply = await (here(request) if member.id == self._me else self._peers.ask(member, "GET", "/nodes"))
            except UnavailableError:
                reply = None
            found = json_of(reply)[0] if reply is not None and reply.status == 200 else {"status": "unreachable"}
            return {"id": member.id, **found, "url": member.url, "labels": member.labels}

        members = sorted(self._members(), key=lambda member: member.id)
        return web.json_response(await asyncio.gather(*map(described, members)))

    async def _from_all(self, request: web.Request, here: Handler) -> list[web.StreamResponse]:
        replies = [await here(request), *await self._from_others(request)]  # ours first, which validates the query
        if any(reply.status != 200 for reply in replies):
            raise UnavailableError("a node failed to give its part of the list")
        return replies

    async def _from_any(self, request: web.Request, here: Handler) -> list[web.StreamResponse]:
        """Those that know what it names."""
        theirs = [reply for reply in await self._from_others(request) if reply.status == 200]
        try:
            return [await here(request), *theirs]
        except NotFoundError:
            if not theirs:
                raise
            return theirs

    async def _from_others(self, request: web.Request) -> list[web.StreamResponse]:
        others = [member for member in self._members() if member.id != self._me]
        return await asyncio.gather(*(self._peers.ask(each, "GET", request.rel_url.raw_path_qs) for each in others))

    def _members(self) -> list[Member]:
        return list(self._view.loaded_members().values())


def _merged(
    request: web.Request, replies: Sequence[web.StreamResponse], time: str, key: str, *, newest_first: bool = True
) -> web.Response:
    """One page from those of the nodes, in the order of the fields `time` and `key`."""
    items, at = [item for reply in replies for item in json_of(reply)], _time(time)
    # A sandbox that has just moved may still be listed, as paused, by its old node.
    by_key = {item[key]: item for item in sorted(items, key=lambda item: item.get("state") != "paused")}
    ordered = sorted(by_key.values(), key=lambda item: (at(item), item[key]), reverse=newest_first)
    response = web.json_response(page := ordered[: _limit(request, DEFAULT_PAGE)])
    if len(ordered) > len(page) or any(NEXT_TOKEN in reply.headers for reply in replies):
        response.headers[NEXT_TOKEN] = token_after(at(page[-1]), page[-1][key])
    return response


def _token_of(reply: web.StreamResponse) -> dict[str, str]:
    return {NEXT_TOKEN: reply.headers[NEXT_TOKEN]} if NEXT_TOKEN in reply.headers else {}


def _limit(request: web.Request, default: int) -> int:
    """The local handler has already validated it."""
    return int(float(request.query.get("limit") or default))
