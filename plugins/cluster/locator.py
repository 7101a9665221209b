"""Remembers which node has a running sandbox, and finds one by asking the nodes while etcd is out of reach."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence

from agentenv_host.plugin.errors import UnavailableError
from agentenv_plugins.cluster.peers import Peers, json_of
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.view import View

TRUSTED_S = 5
"""Nothing tells this node of a move. The old node passes requests on, so one that is out of date costs only a hop."""
MAX_REMEMBERED = 100_000
MAX_SEARCHES = 64
"""Anyone may name a sandbox that does not exist, and each search asks every node."""


class Locator:
    def __init__(self, view: View, peers: Peers, node_id: str) -> None:
        self._view = view
        self._peers = peers
        self._me = node_id
        self._known = OrderedDict[str, tuple[str, float]]()
        self._search_count = 0

    def remembered(self, sandbox_id: str) -> Member | None:
        node_id, at = self._known.get(sandbox_id, ("", 0))
        member = self._view.members.get(node_id)
        return member if member and not member.drained and time.monotonic() < at + TRUSTED_S else None

    def remember(self, sandbox_id: str, node_id: str) -> None:
        self.forget(sandbox_id)
        if node_id != self._me:
            self._known[sandbox_id] = node_id, time.monotonic()
        if len(self._known) > MAX_REMEMBERED:
            self._known.popitem(last=False)

    def forget(self, sandbox_id: str) -> None:
        self._known.pop(sandbox_id, None)

    async def search(self, sandbox_id: str) -> Member | None:
        """First asks the node that had it last."""
        members = self._view.members
        last = members.get(self._known.get(sandbox_id, ("", 0))[0])
        found = last and await self._ask([last], sandbox_id)
        if not found and self._search_count < MAX_SEARCHES:
            self._search_count += 1
            try:
                found = await self._ask([each for each in members.values() if each.id != self._me], sandbox_id)
            finally:
                self._search_count -= 1
        if found:
            self.remember(sandbox_id, found.id)
        return found

    async def _ask(self, members: Sequence[Member], sandbox_id: str) -> Member | None:
        """One that says that it is paused may not know that it has moved, so the others are heard first."""
        asking = [asyncio.create_task(self._description(each, sandbox_id)) for each in members]
        found = None
        try:
            for answer in asyncio.as_completed(asking):
                if (described := await answer) and described["clientID"] != self._me:
                    found = self._view.members.get(described["clientID"])
                    if described["state"] == "running":
                        break
        finally:
            for task in asking:
                task.cancel()
        return found

    async def _description(self, member: Member, sandbox_id: str) -> dict[str, str] | None:
        try:
            reply = await self._peers.ask(member, "GET", f"/sandboxes/{sandbox_id}")
        except UnavailableError:
            return None
        return dict(json_of(reply)) if reply.status == 200 else None
