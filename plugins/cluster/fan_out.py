"""Asks many nodes for their parts of one list, and keeps count of those that do not answer."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from yarl import URL

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.nodes import COMPLETE, UNANSWERED
from agentenv_host.plugin.pages import NEXT_TOKEN
from agentenv_plugins.cluster.peers import Peers, json_of
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.view import View

PARALLEL = 128
MAX_NAMED = 400
"""More would not fit a header that every client takes."""


@dataclass(frozen=True)
class Part:
    content: Any
    next_token: str | None

    @classmethod
    def of(cls, reply: web.StreamResponse) -> "Part":
        return cls(json_of(reply), reply.headers.get(NEXT_TOKEN))


class FanOut:
    """For one request."""

    def __init__(self, view: View, peers: Peers, node_id: str, request: web.Request) -> None:
        self._peers = peers
        self._request = request
        self._limit = asyncio.Semaphore(PARALLEL)
        members = view.loaded_members()
        self.others = [member for member in members.values() if member.id != node_id]
        self.silent: set[str] = set()
        self._lost = view.owners.keys() - members.keys() - {node_id}
        """Each still has sandboxes, which are paused on its disk alone or are about to be failed over."""

    async def ask(self, member: Member, changes: Mapping[str, str | int | None] = {}) -> Part | None:
        """With those changes to the query. None if the node is silent, or does not know the route or what it names."""
        try:
            async with self._limit:
                reply = await self._peers.ask(member, "GET", changed(self._request.rel_url, changes).raw_path_qs)
        except UnavailableError:
            reply = None
        if reply is None or reply.status not in (200, 404):
            self.silent.add(member.id)
        return Part.of(reply) if reply is not None and reply.status == 200 else None

    async def ask_all(self) -> list[Part]:
        return list(filter(None, await asyncio.gather(*map(self.ask, self.others))))

    def refuse_if_incomplete(self) -> None:
        if self.silent:
            others = f", nor are {len(self.silent) - 1} more" if len(self.silent) > 1 else ""
            raise UnavailableError(f"node {min(self.silent)} is not answering{others}, so the list would be incomplete")

    def reply(self, content: object, next_token: str | None = None) -> web.Response:
        if self._request.headers.get(COMPLETE, "").lower() == "true":
            self.refuse_if_incomplete()
        unanswered = ",".join(sorted(self.silent | self._lost)[:MAX_NAMED])
        headers = {NEXT_TOKEN: next_token, UNANSWERED: unanswered}
        return web.json_response(content, headers={name: value for name, value in headers.items() if value})


def changed(url: URL, changes: Mapping[str, str | int | None]) -> URL:
    """None removes a parameter."""
    given = {name: value for name, value in changes.items() if value is not None}
    return url.without_query_params(*changes).extend_query(given) if changes else url
