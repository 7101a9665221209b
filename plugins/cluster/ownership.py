"""Reconciles this node's sandboxes with their entries in etcd, and takes sandboxes over from other nodes."""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from agentenv_host.plugin.cluster import Node, Parcel, Resident
from agentenv_host.plugin.errors import AgentenvError, MovedError
from agentenv_host.plugin.tasks import shielded
from agentenv_plugins.cluster.sandbox_table import Row, SandboxTable, moved
from agentenv_plugins.cluster.schema import State
from agentenv_plugins.cluster.session import Session

log = logging.getLogger(__name__)

WORKERS = 16
RETRY_S = 1
ATTEMPTS = 3


class Ownership:
    def __init__(self, session: Session, table: SandboxTable, node: Node) -> None:
        self._session = session
        self._table = table
        self._node = node
        self.offered: set[str] = set()
        self._dirty: set[str] = set()
        self._doubted: set[str] = set()
        self._failures: dict[str, tuple[float, str]] = {}
        self._queue = asyncio.Queue[str]()
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        session.on_connect, session.on_change, session.on_doubt = self.offered.clear, self._on_change, self._on_doubt

    def notice(self, sandbox_id: str) -> None:
        """Queues the sandbox for reconciliation."""
        if sandbox_id not in self._dirty:
            self._dirty.add(sandbox_id)
            self._queue.put_nowait(sandbox_id)

    async def run_forever(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(WORKERS)))

    async def mark(self, sandbox_id: str, state: State, parcel: Parcel | None = None) -> None:
        """Sets the entry's state, and fails unless this node still owns it. The caller holds the sandbox's lock."""
        self._session.require()
        self.offered.discard(sandbox_id)
        self.notice(sandbox_id)  # reconcile afterwards, even if this fails
        for attempts_left in reversed(range(ATTEMPTS)):
            row = await self._table.read(sandbox_id)
            if not row.entry or row.entry.node != self._node.id:
                raise moved(sandbox_id)
            try:
                await self._table.set(row, state, parcel)
                break
            except MovedError:  # the conflict may be only with our own reconciler
                if not attempts_left:
                    raise
        if parcel:
            self.offered.add(sandbox_id)

    @asynccontextmanager
    async def taking(self, sandbox_id: str) -> AsyncIterator[None]:
        """Makes this node the owner of a stored sandbox. No other node can take it inside the `async with` block."""

        def unlock(_: object) -> None:
            lock.release()
            self.notice(sandbox_id)

        await (lock := self._lock_for(sandbox_id)).acquire()
        taking = asyncio.create_task(self._take(sandbox_id))
        try:
            await shielded(taking)
            yield
        finally:
            # The takeover outlives a cancelled request, so it keeps the lock until it is done.
            taking.add_done_callback(unlock)

    async def _take(self, sandbox_id: str) -> None:
        row = await self._table.read(sandbox_id)
        if not (entry := row.entry):
            raise moved(sandbox_id)
        if entry.node == self._node.id and self._node.resident(sandbox_id):
            return
        is_orphaned = entry.state == "locked" and entry.node not in self._session.view.members
        if entry.state != "stored" and not is_orphaned:
            raise moved(sandbox_id)
        # Adopt first, so that we pin its layers before its old node unpins them.
        await self._node.adopt(await self._table.parcel(sandbox_id))
        self.offered.discard(sandbox_id)
        await self._table.set(row, "locked")
        log.info("sandbox %s has come from node %s", sandbox_id, entry.node)

    def _on_change(self, sandbox_ids: Iterable[str]) -> None:
        for sandbox_id in filter(self._concerns_us, sandbox_ids):
            self.notice(sandbox_id)

    def _on_doubt(self, sandbox_ids: Iterable[str] | None) -> None:
        if sandbox_ids is None:
            sandbox_ids = {*self._node.sandbox_ids(), *self._session.view.owned}
        for sandbox_id in filter(self._concerns_us, sandbox_ids):
            self._doubted.add(sandbox_id)
            self.notice(sandbox_id)

    def _concerns_us(self, sandbox_id: str) -> bool:
        return sandbox_id in self._session.view.owned or bool(self._node.resident(sandbox_id))

    async def _work(self) -> None:
        while True:
            sandbox_id = await self._queue.get()
            await self._session.connected.wait()
            lock, (failed_at, problem) = self._lock_for(sandbox_id), self._failures.get(sandbox_id, (0, ""))
            if lock.locked() or time.monotonic() < failed_at + RETRY_S:  # a resume may hold the lock for long
                asyncio.get_running_loop().call_later(RETRY_S / 10, self._queue.put_nowait, sandbox_id)
                continue
            self._dirty.discard(sandbox_id)
            try:
                async with lock:
                    await self._reconcile(sandbox_id)
                self._failures.pop(sandbox_id, None)
            except Exception as error:
                if str(error) != problem and self._session.connected.is_set() and not isinstance(error, MovedError):
                    is_a_bug = not isinstance(error, AgentenvError)
                    log.error("cannot tell the cluster of sandbox %s: %s", sandbox_id, error, exc_info=is_a_bug)
                self._failures[sandbox_id] = time.monotonic(), str(error)
                self._doubted.add(sandbox_id)
                self.notice(sandbox_id)

    async def _reconcile(self, sandbox_id: str) -> None:
        """Runs again after every change to the sandbox or its entry, so transient states can be skipped."""
        me, resident = self._node.id, self._node.resident(sandbox_id)
        if resident and (resident.state == "passing" or await self._is_in_sync(resident)):
            return

        self._doubted.discard(sandbox_id)
        row, resident = await self._table.read(sandbox_id), self._node.resident(sandbox_id)
        is_ours = bool(row.entry and row.entry.node == me)
        if row.indexed_as != (row.entry.state if row.entry and is_ours else None):
            await self._table.mend_index(me, row)
        if not (resident and is_ours):
            self.offered.discard(sandbox_id)
        if not resident:
            if is_ours:
                await self._close(row)
        elif resident.state == "passing":
            self._doubted.add(sandbox_id)
        elif is_ours:
            await self._update(row, resident)
        elif row.entry or row.tombstone or resident.released:
            log.info("sandbox %s is no longer this node's", sandbox_id)
            await self._node.give_up(sandbox_id, row.tombstone.ending if row.tombstone else None)
        else:
            await self._table.register(resident, resident.state)

    async def _is_in_sync(self, resident: Resident) -> bool:
        sandbox_id, wanted = resident.sandbox_id, await self._wanted_state(resident)
        is_indexed = sandbox_id not in self._doubted and self._session.view.owned.get(sandbox_id) == wanted
        return is_indexed and (wanted != "stored" or sandbox_id in self.offered)

    async def _wanted_state(self, resident: Resident) -> State:
        if resident.state != "paused":
            return "running"
        return "stored" if await self._node.can_release(resident.sandbox_id) else "paused"

    async def _update(self, row: Row, resident: Resident) -> None:
        assert row.entry
        wanted = await self._wanted_state(resident)
        if wanted != "stored":
            if wanted != row.entry.state:
                await self._table.set(row, wanted)
        elif row.entry.state != "stored" or row.sandbox_id not in self.offered:
            await self._node.release(row.sandbox_id)

    async def _close(self, row: Row) -> None:
        """Resolves an entry that names this node, for a sandbox that this node does not have."""
        assert row.entry
        ending = await self._node.ending_of(row.sandbox_id)
        if not ending and row.entry.state in ("stored", "locked"):  # our home was restored from a backup
            await self._node.adopt(await self._table.parcel(row.sandbox_id))
            self.notice(row.sandbox_id)
        else:
            await self._table.end(row, ending)

    def _lock_for(self, sandbox_id: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox_id, asyncio.Lock())
