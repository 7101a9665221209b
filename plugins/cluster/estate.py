"""The sandboxes of a node whose lease has run out."""

import asyncio
import logging
import zlib
from contextlib import suppress

from agentenv_host.plugin.cluster import Node
from agentenv_host.plugin.errors import AgentenvError, MovedError, UnavailableError
from agentenv_host.plugin.sandboxes import Ending, Reason
from agentenv_plugins.cluster.ledger import Ledger, Reading
from agentenv_plugins.cluster.ownership import Ownership
from agentenv_plugins.cluster.session import Session

log = logging.getLogger(__name__)

RETRY_S = 1
PARALLEL = 8


class Estate:
    def __init__(self, session: Session, ledger: Ledger, ownership: Ownership, node: Node) -> None:
        self._session = session
        self._ledger = ledger
        self._ownership = ownership
        self._node = node
        self._lanes = asyncio.Semaphore(PARALLEL)

    async def settle(self, reading: Reading, *, killing: bool = False) -> None:
        """A running one is lost, and a stored one becomes ours. One that is paused on that node alone waits for it."""
        assert reading.entry
        sandbox_id, entry = reading.sandbox_id, reading.entry
        if entry.state == "stored" or (entry.state == "locked" and self._session.may_judge):
            async with self._ownership.taking(sandbox_id):
                return
        if not self._session.may_judge or (entry.state == "paused" and not killing):
            raise UnavailableError(f"sandbox {sandbox_id} is only on node {entry.node}, which is down")
        if entry.state == "paused":
            ending = Ending(Reason.KILLED, "a client killed it")
        else:
            ending = Ending(Reason.NODE_LOST, f"its node {entry.node} stopped answering the cluster")
        await self._ledger.end(reading, ending)
        await self._node.remember(sandbox_id, entry.template, entry.started_at, ending)

    async def run_forever(self) -> None:
        """Each member sees to a share. A request for any other settles that one at once."""
        view = self._session.view
        while True:
            view.members_changed.clear()
            if not ((orphans := self._our_share()) or view.missing()):
                await view.members_changed.wait()
            elif self._session.may_judge:
                view.give_up_on_the_missing()
                await asyncio.gather(*map(self._see_to, orphans))
            await asyncio.sleep(RETRY_S)

    def _our_share(self) -> list[str]:
        members, me = self._session.view.members, self._node.id
        heirs = sorted(each for each, member in members.items() if not member.drained) or sorted(members)
        return [
            sandbox_id
            for sandbox_id, route in self._session.view.routes.items()
            if route.node not in members and route.state != "paused"
            if heirs and heirs[zlib.crc32(sandbox_id.encode()) % len(heirs)] == me != route.node
        ]

    async def _see_to(self, sandbox_id: str) -> None:
        try:
            with suppress(MovedError):
                async with self._lanes:
                    reading = await self._ledger.read(sandbox_id)
                    if reading.entry and reading.entry.node not in self._session.view.members:
                        await self.settle(reading)
        except Exception as error:
            is_a_bug = not isinstance(error, AgentenvError)
            log.error("cannot take over sandbox %s yet: %s", sandbox_id, error, exc_info=is_a_bug)
