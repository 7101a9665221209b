"""Serves a request with a key at most once.

Whatever a request makes is committed together with its receipt. The reply is added to the receipt, and then sent. So a
retry finds no receipt, and is served; or a reply, which it is given; or the work of a request that was cut short and
that no client has heard of, which is undone before the retry is served.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import AgentenvError, ConflictError
from agentenv_host.plugin.idempotency import KEY_HEADER, Made, Write, on_made
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.plugin.tasks import shielded
from agentenv_plugins.idempotency.claims import SETTLE_PATH, Claims
from agentenv_plugins.idempotency.digests import Digests, digests_of
from agentenv_plugins.idempotency.receipts import Receipt, ReceiptTable
from agentenv_plugins.idempotency.results import Results, to_store

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")
Serve = Callable[[], Awaitable[web.Response]]


class KeyedRequests:
    def __init__(self, receipts: ReceiptTable, claims: Claims, results: Results) -> None:
        self._receipts = receipts
        self._claims = claims
        self._results = results
        self._under_way: dict[str, asyncio.Task[Any]] = {}

    async def once(self, request: web.Request, serve: Serve) -> web.Response:
        digests = await digests_of(request)
        while True:
            match await self._in_turn(digests.key, partial(self._attempt, digests, serve)):
                case web.Response() as response:
                    return response
                case Receipt() as earlier if earlier.request != digests.request:
                    raise ConflictError(f"this {KEY_HEADER} came with another request before", hint="use a new key")
                case Receipt(reply=reply) if reply:
                    return await self._results.replay(reply)
                case Receipt() as claim:
                    await self._claims.wait_for(digests.key, claim)

    @operation("POST", SETTLE_PATH, status=204, access=Access.ADMIN)
    async def settle(self, call: Call) -> None:
        """For the nodes of a cluster: wait for this node's request with that key's digest, and share its result."""
        await self._in_turn(call.id, partial(self._settle, call.id))

    async def _in_turn(self, key: str, work: Callable[[], Coroutine[Any, Any, ResultT]]) -> ResultT:
        """Once begun, it goes on if its client leaves, since that client is likely to be back with the same key."""
        while earlier := self._under_way.get(key):
            await asyncio.wait([earlier])
        task = asyncio.create_task(work())
        self._under_way[key] = task
        task.add_done_callback(lambda _: self._under_way.pop(key))
        return await shielded(task)

    async def _attempt(self, digests: Digests, serve: Serve) -> web.Response | Receipt | None:
        """The response, or else what was found for the key. None if it is to be tried again."""
        if earlier := await self._claims.take(digests):
            return earlier
        try:
            earlier = await self._receipts.find(digests.key)
            if earlier and (earlier.reply or earlier.request != digests.request):
                await self._claims.end(digests.key, earlier if earlier.reply else None)
                return earlier
            await self._undo(digests.key, earlier)
            await self._receipts.check_room()
            response, receipt = await self._serve(digests, serve)
        except Exception:
            try:
                await self._settle(digests.key)
            except AgentenvError as error:
                log.warning("what a failed request made is left for its retry to undo: %s", error)
            raise
        if await self._claims.end(digests.key, receipt):
            return response
        await self._undo(digests.key, receipt)  # this node was taken for lost, and another has served a retry
        return None

    async def _serve(self, digests: Digests, serve: Serve) -> tuple[web.Response, Receipt | None]:
        """A request that made nothing, such as a fork whose children all failed, gets no receipt."""
        receipt: Receipt | None = None

        def note(made: Made) -> Write:
            nonlocal receipt
            so_far = receipt or Receipt(request=digests.request)
            sandbox_ids, snapshots = (*so_far.sandbox_ids, *made.sandbox_ids), (*so_far.snapshots, *made.snapshots)
            receipt = Receipt(request=digests.request, sandbox_ids=sandbox_ids, snapshots=snapshots)
            return self._receipts.write(digests.key, receipt)

        on_made.set(note)  # for this task, and those that it starts
        response = await serve()
        if receipt:
            receipt = receipt.model_copy(update={"reply": to_store(response)})
            await self._receipts.save(digests.key, receipt)
        return response, receipt

    async def _settle(self, key: str) -> None:
        """No request with the key is under way here. Its receipt is shared if it has a reply, and otherwise undone."""
        receipt = await self._receipts.find(key)
        if receipt and not receipt.reply:
            await self._undo(key, receipt)
            receipt = None
        await self._claims.end(key, receipt)

    async def _undo(self, key: str, receipt: Receipt | None) -> None:
        if receipt:
            await self._results.undo(receipt)
            await self._receipts.delete(key)
