"""Fails over a dead node's sandboxes: stored ones stay resumable, and running ones are ended."""

import asyncio
import logging
import zlib
from contextlib import suppress

from agentenv_host.plugin.callers import Caller, acting_as
from agentenv_host.plugin.cluster import Node
from agentenv_host.plugin.errors import AgentenvError, MovedError, UnavailableError
from agentenv_host.plugin.sandboxes import Ending, Reason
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
        self._semaphore = asyncio.Semaphore(PARALLEL)

    async def fail_over(self, row: Row, *, killing: bool = False) -> None:
        """Takes over a stored sandbox, or ends a running one as lost.

        One that is paused only on the dead node's disk waits for that node to return, unless `killing`.
        """
        assert row.entry
        sandbox_id, entry = row.sandbox_id, row.entry
        if entry.state == "stored" or (entry.state == "locked" and self._session.may_fail_over):
            async with self._ownership.taking(sandbox_id):
                return
        if not self._session.may_fail_over or (entry.state == "paused" and not killing):
            raise UnavailableError(f"sandbox {sandbox_id} is only on node {entry.node}, which is down")
        if entry.state == "paused":
            ending = Ending(Reason.KILLED, "a client killed it", f"it was only on node {entry.node}, which was down")
        else:
            ending = Ending(Reason.NODE_LOST, f"its node {entry.node} stopped answering the cluster")
        await self._table.end(row, ending)
        with acting_as(Caller(entry.team)):
            await self._node.remember(sandbox_id, entry.template, entry.started_at, ending)

    async def run_forever(self) -> None:
        """Each member fails over a share of the orphans. A request for any orphan fails that one over at once."""
        view = self._session.view
        while True:
            view.members_changed.clear()
            if not ((orphans := self._our_share()) or view.missing()):
                await view.members_changed.wait()
            elif self._session.may_fail_over:
                view.declare_missing_lost()
                await asyncio.gather(*map(self._try_fail_over, orphans))
            await asyncio.sleep(RETRY_S)

    def _our_share(self) -> list[str]:
        members, me = self._session.view.members, self._node.id
        successors = sorted(each for each, member in members.items() if not member.drained) or sorted(members)
        return [
            sandbox_id
            for sandbox_id, route in self._session.view.routes.items()
            if route.node not in members and route.state != "paused"
            if successors and successors[zlib.crc32(sandbox_id.encode()) % len(successors)] == me != route.node
        ]

    async def _try_fail_over(self, sandbox_id: str) -> None:
        try:
            with suppress(MovedError):
                async with self._semaphore:
                    row = await self._table.read(sandbox_id)
                    if row.entry and row.entry.node not in self._session.view.members:
                        await self.fail_over(row)
        except Exception as error:
            is_a_bug = not isinstance(error, AgentenvError)
            log.error("cannot take over sandbox %s yet: %s", sandbox_id, error, exc_info=is_a_bug)
