"""Keeps this node's sandboxes and the ledger in step, and takes sandboxes over from other nodes."""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from agentenv_host.plugin.cluster import Node, Parcel, Resident
from agentenv_host.plugin.errors import AgentenvError, MovedError
from agentenv_plugins.cluster.ledger import Ledger, Reading, moved
from agentenv_plugins.cluster.schema import State
from agentenv_plugins.cluster.session import Session

log = logging.getLogger(__name__)

WORKERS = 16
RETRY_S = 1
ATTEMPTS = 3


class Ownership:
    def __init__(self, session: Session, ledger: Ledger, node: Node) -> None:
        self._session = session
        self._ledger = ledger
        self._node = node
        self.offered: set[str] = set()
        self._doubtful: set[str] = set()
        self._failures: dict[str, tuple[float, str]] = {}
        self._queue = asyncio.Queue[str]()
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        session.on_change = self._on_change

    def notice(self, sandbox_id: str) -> None:
        if sandbox_id not in self._doubtful:
            self._doubtful.add(sandbox_id)
            self._queue.put_nowait(sandbox_id)

    async def run_forever(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(WORKERS)))

    async def mark(self, sandbox_id: str, state: State, parcel: Parcel | None = None) -> None:
        """Called in the sandbox's turn on this node. It fails unless the sandbox is still ours."""
        self._session.require()
        self.offered.discard(sandbox_id)
        self.notice(sandbox_id)  # however this ends
        for attempts_left in reversed(range(ATTEMPTS)):
            reading = await self._ledger.read(sandbox_id)
            if not reading.entry or reading.entry.node != self._node.id:
                raise moved(sandbox_id)
            try:
                await self._ledger.set(reading, state, parcel)
                break
            except MovedError:  # perhaps only by our own bookkeeping
                if not attempts_left:
                    raise
        if parcel:
            self.offered.add(sandbox_id)

    @asynccontextmanager
    async def taking(self, sandbox_id: str) -> AsyncIterator[None]:
        """Makes a stored sandbox this node's. No other can take it before the block ends."""

        def let_go(_: object) -> None:
            turn.release()
            self.notice(sandbox_id)

        await (turn := self._turn(sandbox_id)).acquire()
        taking = asyncio.create_task(self._take(sandbox_id))
        try:
            await asyncio.shield(taking)
            yield
        finally:
            # If the client has left it goes on, and a second one must not overtake it.
            taking.add_done_callback(let_go)

    async def _take(self, sandbox_id: str) -> None:
        reading = await self._ledger.read(sandbox_id)
        if not (entry := reading.entry):
            raise moved(sandbox_id)
        if entry.node == self._node.id and self._node.resident(sandbox_id):
            return
        is_orphaned = entry.state == "locked" and entry.node not in self._session.view.members
        if entry.state != "stored" and not is_orphaned:
            raise moved(sandbox_id)
        # In this order, so that our pins are on its layers before its old node lets go of them.
        await self._node.adopt(await self._ledger.parcel(sandbox_id))
        self.offered.discard(sandbox_id)
        await self._ledger.set(reading, "locked")
        log.info("sandbox %s has come from node %s", sandbox_id, entry.node)

    def _on_change(self, sandbox_ids: Iterable[str] | None) -> None:
        routes, me = self._session.view.routes, self._node.id
        if sandbox_ids is None:
            self.offered.clear()
            sandbox_ids = {*self._node.sandbox_ids(), *(each for each, route in routes.items() if route.node == me)}
        for sandbox_id in sandbox_ids:
            route = routes.get(sandbox_id)
            if (route and route.node == me) or self._node.resident(sandbox_id):
                self.notice(sandbox_id)

    async def _work(self) -> None:
        while True:
            sandbox_id = await self._queue.get()
            await self._session.connected.wait()
            turn, (failed_at, problem) = self._turn(sandbox_id), self._failures.get(sandbox_id, (0, ""))
            if turn.locked() or time.monotonic() < failed_at + RETRY_S:  # a resume may hold its turn for long
                asyncio.get_running_loop().call_later(RETRY_S / 10, self._queue.put_nowait, sandbox_id)
                continue
            self._doubtful.discard(sandbox_id)
            try:
                async with turn:
                    await self._settle(sandbox_id)
                self._failures.pop(sandbox_id, None)
            except Exception as error:
                if str(error) != problem and self._session.connected.is_set() and not isinstance(error, MovedError):
                    is_a_bug = not isinstance(error, AgentenvError)
                    log.error("cannot tell the cluster of sandbox %s: %s", sandbox_id, error, exc_info=is_a_bug)
                self._failures[sandbox_id] = time.monotonic(), str(error)
                self.notice(sandbox_id)

    async def _settle(self, sandbox_id: str) -> None:
        """Each change of the sandbox or its entry leads here again, so only the end state must be right."""
        me, resident = self._node.id, self._node.resident(sandbox_id)
        if resident and (resident.state == "passing" or await self._is_in_step(resident)):
            return

        reading, resident = await self._ledger.read(sandbox_id), self._node.resident(sandbox_id)
        is_ours = bool(reading.entry and reading.entry.node == me)
        if not (resident and is_ours):
            self.offered.discard(sandbox_id)
        if not resident:
            if is_ours:
                await self._close(reading)
        elif resident.state == "passing":
            return
        elif is_ours:
            await self._update(reading, resident)
        elif reading.entry or reading.grave or resident.released:
            log.info("sandbox %s is no longer this node's", sandbox_id)
            await self._node.give_up(sandbox_id, reading.grave.ending if reading.grave else None)
        else:
            await self._ledger.register(resident, resident.state)

    async def _is_in_step(self, resident: Resident) -> bool:
        wanted, route = await self._wanted(resident), self._session.view.routes.get(resident.sandbox_id)
        return route == (self._node.id, wanted) and (wanted != "stored" or resident.sandbox_id in self.offered)

    async def _wanted(self, resident: Resident) -> State:
        if resident.state != "paused":
            return "running"
        return "stored" if await self._node.can_release(resident.sandbox_id) else "paused"

    async def _update(self, reading: Reading, resident: Resident) -> None:
        assert reading.entry
        wanted = await self._wanted(resident)
        if wanted != "stored":
            if wanted != reading.entry.state:
                await self._ledger.set(reading, wanted)
        elif reading.entry.state != "stored" or reading.sandbox_id not in self.offered:
            await self._node.release(reading.sandbox_id)

    async def _close(self, reading: Reading) -> None:
        """The entry is ours, and we have no such sandbox."""
        assert reading.entry
        ending = await self._node.ending_of(reading.sandbox_id)
        if not ending and reading.entry.state in ("stored", "locked"):  # our home was restored from a backup
            await self._node.adopt(await self._ledger.parcel(reading.sandbox_id))
            self.notice(reading.sandbox_id)
        else:
            await self._ledger.end(reading, ending)

    def _turn(self, sandbox_id: str) -> asyncio.Lock:
        return self._turns.setdefault(sandbox_id, asyncio.Lock())
