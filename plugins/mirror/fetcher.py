"""One fetch: claims its chunks at their trackers, gets from peers what they have, and the rest from the origin.

The event loop talks to peers. The thread that wants the chunks talks to the origin, which may block for a minute.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from queue import SimpleQueue

from agentenv_host.plugin.mirror import Chunks, Origin
from agentenv_plugins.mirror.client import Client
from agentenv_plugins.mirror.files import Status
from agentenv_plugins.mirror.ring import SPAN_CHUNKS
from agentenv_plugins.mirror.transfers import Transfer, Transfers

log = logging.getLogger(__name__)

CHUNKS_AT_ONCE = 4
"""Of one span, from peers."""

_GiveUp = Callable[[Sequence[int]], None]


class Fetcher:
    def __init__(self, client: Client, transfers: Transfers, status: Status, patience_s: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._client = client
        self._transfers = transfers
        self._status = status
        self._patience_s = patience_s

    @contextmanager
    def fetching(self, origin: Origin, numbers: Sequence[int]) -> Iterator[Chunks]:
        """As `Mirror.fetching`. Never call it on the event loop."""
        with self._transfers.of(origin.key, numbers) as transfers:
            self._fetch(origin, transfers)
            yield lambda number: transfers[number].outcome.result()

    def _fetch(self, origin: Origin, transfers: Mapping[int, Transfer]) -> None:
        """What no peer has is downloaded at once, since a peer that this node waits for may be waiting for that."""
        downloads, given_up = _Downloads(origin, transfers), SimpleQueue[Sequence[int] | None]()
        asking = asyncio.run_coroutine_threadsafe(self._ask_peers(origin, transfers, given_up.put), self._loop)
        asking.add_done_callback(lambda _: given_up.put(None))
        while None not in (batch := [given_up.get(), *(given_up.get() for _ in range(given_up.qsize()))]):
            downloads.get({number for numbers in batch for number in numbers or ()})
        if not asking.cancelled() and (error := asking.exception()):
            log.error("the mirror failed, so the origin is asked", exc_info=error)
        downloads.get({number for number, transfer in transfers.items() if not transfer.outcome.done()})
        self._loop.call_soon_threadsafe(self._count, downloads.size_bytes)

    def _count(self, size_bytes: int) -> None:
        self._status.bytes_from_origins += size_bytes

    async def _ask_peers(self, origin: Origin, transfers: Mapping[int, Transfer], give_up: _GiveUp) -> None:
        deadline = self._loop.time() + self._patience_s

        async def ask_for(number: int, holders: Sequence[str], ticket: int, turn: asyncio.Semaphore) -> None:
            async with turn:
                for node_id in holders:
                    if chunk := await self._client.chunk(node_id, origin, number, ticket, deadline):
                        transfers[number].outcome.set_result(chunk)
                        return
            give_up([number])

        spans = [list(span) for _, span in groupby(transfers, lambda number: number // SPAN_CHUNKS)]
        claims = await asyncio.gather(*(self._client.claim(origin.key, span, deadline) for span in spans))
        unheld = []
        async with asyncio.TaskGroup() as tasks:
            for span, claim in zip(spans, claims, strict=True):
                turn = asyncio.Semaphore(CHUNKS_AT_ONCE)
                for number, holders in zip(span, claim.holders, strict=True):
                    transfers[number].note_ticket(claim.ticket)
                    if holders:
                        tasks.create_task(ask_for(number, holders, claim.ticket, turn))
                    else:
                        unheld.append(number)
            give_up(unheld)


class _Downloads:
    """Of one fetch, from the origin. A failure fails only the chunks that no peer has sent."""

    def __init__(self, origin: Origin, transfers: Mapping[int, Transfer]) -> None:
        self.size_bytes = 0
        self._origin = origin
        self._transfers = transfers
        self._failure: Exception | None = None

    def get(self, wanted: Collection[int]) -> None:
        """One request for each run that no chunk from a peer interrupts."""
        for is_wanted, run in groupby(self._transfers, lambda number: number in wanted):
            if is_wanted:
                self._get_run(list(run))

    def _get_run(self, run: Sequence[int]) -> None:
        try:
            if self._failure:  # the origin has had all the patience that a guest has
                raise self._failure
            unpack = self._origin.download(run[0], run[-1])
        except Exception as error:
            self._failure = error
            for number in run:
                self._transfers[number].outcome.set_exception(error)
            return
        for number in run:
            self.size_bytes += self._origin.length(number)
            try:
                self._transfers[number].outcome.set_result(unpack(number))
            except ValueError as error:
                self._transfers[number].outcome.set_exception(error)
