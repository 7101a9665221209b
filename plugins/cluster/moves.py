"""Holds the requests for a running sandbox while a drain moves it, so that its clients never find it paused.

Its old node holds them from just before the pause. A node that is asked to resume it holds them too, since etcd names
that node as the owner from then on.
"""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from aiohttp import web
from pydantic import BaseModel

from agentenv_host.plugin.cluster import Node
from agentenv_host.plugin.errors import AgentenvError, UnavailableError
from agentenv_host.plugin.tasks import Tasks
from agentenv_plugins.cluster.ownership import Ownership
from agentenv_plugins.cluster.peers import Peers
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.view import View

RESUME, WAIT = "/cluster/moves/resume", "/cluster/moves/wait"
LONGEST_HOLD_S = 45
"""Short of the SDKs' own timeout, so that they get our reason."""
GRACE_S = 5
"""For the API's requests that have passed before a hold begins."""
POLL_S = 0.01


class Move(BaseModel):
    sandbox_id: str
    origin: str
    """The id of the drained node."""
    timeout_s: int


class Moves:
    def __init__(self, view: View, ownership: Ownership, peers: Peers, node: Node, timeout_scale: float) -> None:
        self._view = view
        self._ownership = ownership
        self._peers = peers
        self._node = node
        self._scale = timeout_scale
        self._holds: dict[str, list[asyncio.Event]] = {}
        self._leaving: dict[str, asyncio.Event] = {}
        self._open_requests = Counter[str]()
        self._tasks = Tasks()

    # Clients' requests.

    async def wait(self, sandbox_id: str) -> None:
        if sandbox_id not in self._holds:
            return
        try:
            async with asyncio.timeout(LONGEST_HOLD_S * self._scale):
                while holds := self._holds.get(sandbox_id):
                    await holds[0].wait()
        except TimeoutError:
            raise UnavailableError(f"sandbox {sandbox_id} is still moving to another node", hint="try again") from None

    async def wait_at(self, node_id: str, sandbox_id: str) -> bool:
        """Until that node has finished moving it. False if it was not doing so, or cannot say."""
        with suppress(AgentenvError):
            if (member := self._view.members.get(node_id)) and not member.runs_first_release:
                return (await self._peers.send(member, "POST", WAIT, json.dumps(sandbox_id).encode(), {})).status == 204
        return False

    @contextmanager
    def serving(self, sandbox_id: str) -> Iterator[None]:
        self._open_requests[sandbox_id] += 1
        try:
            yield
        finally:
            self._open_requests[sandbox_id] -= 1
            if not self._open_requests[sandbox_id]:
                del self._open_requests[sandbox_id]

    # The drained node.

    @asynccontextmanager
    async def leaving(self, sandbox_id: str) -> AsyncIterator[None]:
        await self._within_grace(self._is_known_as_drained)  # or other nodes would not `wait_at` this one
        release = self._hold(sandbox_id)
        self._leaving[sandbox_id] = self._holds[sandbox_id][-1]
        try:
            await self._within_grace(lambda: sandbox_id not in self._open_requests)
            yield
        finally:
            del self._leaving[sandbox_id]
            release()

    def _is_known_as_drained(self) -> bool:
        return bool((member := self._view.members.get(self._node.id)) and member.drained)

    async def _within_grace(self, is_over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + GRACE_S * self._scale
        while not is_over() and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)

    async def resume_on(self, member: Member, sandbox_id: str, timeout_s: int) -> web.Response:
        move = Move(sandbox_id=sandbox_id, origin=self._node.id, timeout_s=timeout_s)
        return await self._peers.send(member, "POST", RESUME, move.model_dump_json().encode(), {})

    async def answer_wait(self, request: web.Request) -> web.Response:
        if not (over := self._leaving.get(await request.json())):
            return web.Response(status=404)
        await over.wait()
        return web.Response(status=204)

    # The node that it goes to.

    @asynccontextmanager
    async def resuming(self, sandbox_id: str) -> AsyncIterator[None]:
        """Takes a stored sandbox for the block to resume. If that is refused, the next node can take it at once."""
        async with self._ownership.taking(sandbox_id):
            try:
                yield
            except AgentenvError:
                with suppress(AgentenvError):  # it is released in the background, then
                    await self._node.release(sandbox_id)
                raise

    async def answer_resume(self, request: web.Request) -> web.Response:
        move = Move.model_validate_json(await request.read())
        release = self._hold(move.sandbox_id)
        try:
            async with self.resuming(move.sandbox_id):
                await self._node.resume_moved(move.sandbox_id, move.timeout_s)
        except BaseException:  # it may be this node's, and paused, until the next node that is asked takes it
            self._tasks.start(self.wait_at(move.origin, move.sandbox_id)).add_done_callback(lambda _: release())
            raise
        release()
        return web.Response(status=204)

    async def close(self) -> None:
        await self._tasks.cancel()

    def _hold(self, sandbox_id: str) -> Callable[[], None]:
        def release() -> None:
            holds.remove(over)
            if not holds:
                del self._holds[sandbox_id]
            over.set()

        (holds := self._holds.setdefault(sandbox_id, [])).append(over := asyncio.Event())
        return release
