"""Fails over a dead node's sandboxes: stored ones stay resumable, and running ones are ended."""

import asyncio
import logging
import zlib
from contextlib import suppress

from agentenv_host.plugin.callers import Caller, acting_as
from agentenv_host.plugin.cluster import Node
from agentenv_host.plugin.errors import AgentenvError, MovedError, UnavailableError
from agentenv_host.plugin.sandboxes import Ending, Reason
from agentenv_plugins.cluster.indexing import Indexer
from agentenv_plugins.cluster.ownership import Ownership
from agentenv_plugins.cluster.sandbox_table import Row, SandboxTable
from agentenv_plugins.cluster.session import Session

log = logging.getLogger(__name__)

RETRY_S = 1
PARALLEL = 8


class Failover:
    def __init__(self, session: Session, table: SandboxTable, ownership: Ownership, node: Node) -> None:
        self._session = session
        self._table = table
        self._ownership = ownership
        self._node = node
        self._indexer = Indexer(session, table, node.id)
        self._semaphore = asyncio.Semaphore(PARALLEL)

    async def fail_over(self, row: Row, *, killing: bool = False, removing: bool = False) -> None:
        """Takes over a stored sandbox, or ends a running one as lost.

        One that is paused only on the dead node's disk waits for that node to return, unless `killing` it or
        `removing` the node.
        """
        assert row.entry
        sandbox_id, entry = row.sandbox_id, row.entry
        if entry.state == "stored" or (entry.state == "locked" and self._session.may_fail_over):
            async with self._ownership.taking(sandbox_id):
                return
        if not self._session.may_fail_over or (entry.state == "paused" and not (killing or removing)):
            raise UnavailableError(f"sandbox {sandbox_id} is only on node {entry.node}, which is down")
        if removing:
            ending = Ending(Reason.NODE_LOST, f"its node {entry.node} was removed from the cluster")
        elif entry.state == "paused":
            ending = Ending(Reason.KILLED, "a client killed it", f"it was only on node {entry.node}, which was down")
        else:
            ending = Ending(Reason.NODE_LOST, f"its node {entry.node} stopped answering the cluster")
        await self._table.end(row, ending)
        self._session.view.members_changed.set()  # that may have been its node's last
        with acting_as(Caller(entry.team)):
            await self._node.remember(sandbox_id, entry.template, entry.started_at, ending)

    async def run_forever(self) -> None:
        """Each member fails over a share of the orphans. A request for any orphan fails that one over at once."""
        view = self._session.view
        while True:
            await self._session.connected.wait()
            view.members_changed.clear()
            try:
                is_done = await self._fail_over_our_share()
            except Exception as error:
                log.error("cannot look for lost nodes yet: %s", error, exc_info=not isinstance(error, AgentenvError))
                is_done = False
            if is_done:
                await view.members_changed.wait()
            await asyncio.sleep(RETRY_S)

    async def _fail_over_our_share(self) -> bool:
        """Returns whether there was nothing to do."""
        view = self._session.view
        await self._indexer.update()
        lost = view.owners.keys() - view.members.keys() - {self._node.id}
        if not self._session.may_fail_over:
            return not (lost or view.missing())
        view.declare_missing_lost()
        successors = sorted(each for each, member in view.members.items() if not member.drained) or sorted(view.members)
        orphans = []
        for node_id in lost if successors else ():
            if not (owned := await self._table.owned_by(node_id)):
                await self._indexer.forget_if_empty(node_id)
            orphans += [
                (node_id, sandbox_id)
                for sandbox_id, state in owned.items()
                if state != "paused" and successors[zlib.crc32(sandbox_id.encode()) % len(successors)] == self._node.id
            ]
        await asyncio.gather(*(self._try_fail_over(*orphan) for orphan in orphans))
        return not orphans

    async def _try_fail_over(self, node_id: str, sandbox_id: str) -> None:
        try:
            with suppress(MovedError):
                async with self._semaphore:
                    row = await self._table.read(sandbox_id)
                    if not row.entry or row.entry.node != node_id or row.entry.state == "paused":
                        await self._table.mend_index(node_id, row)
                    elif node_id not in self._session.view.members:
                        await self.fail_over(row)
        except Exception as error:
            is_a_bug = not isinstance(error, AgentenvError)
            log.error("cannot take over sandbox %s yet: %s", sandbox_id, error, exc_info=is_a_bug)
