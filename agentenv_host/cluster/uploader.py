"""Uploads every template, snapshot and paused sandbox in the background, and deletes what no node needs any more."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.plugin.errors import AgentenvError, NotFoundError
from agentenv_host.plugin.periodic import repeat
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state import metrics
from agentenv_host.state.database import Database

log = logging.getLogger(__name__)

PARALLEL_SNAPSHOTS = 4
RETRY_S = 2
LONGEST_RETRY_S = 60
_UNSENT = "SELECT id FROM unsent_snapshots"


class Uploader:
    def __init__(
        self, remote: RemoteSnapshots, catalog: Catalog, database: Database, on_stored: Callable[[str], None]
    ) -> None:
        self._remote = remote
        self._catalog = catalog
        self._database = database
        self._on_stored = on_stored
        self._limit = asyncio.Semaphore(PARALLEL_SNAPSHOTS)
        self._sending: set[str] = set()
        self._wanted: set[str] = set()
        self._may_send, self._may_collect = asyncio.Event(), asyncio.Event()

    def wake(self) -> None:
        """The catalog has changed."""
        self._may_send.set()
        self._may_collect.set()

    async def run_forever(self) -> None:
        async def look() -> float:
            await self._may_send.wait()
            self._may_send.clear()
            self._wanted = await self._database.run(lambda db: {snapshot_id for (snapshot_id,) in db.execute(_UNSENT)})
            for snapshot_id in self._wanted - self._sending:
                self._sending.add(snapshot_id)
                tasks.create_task(self._send(snapshot_id))
            return 0

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(repeat("look for snapshots to store", look))
            tasks.create_task(repeat("collect in the snapshot store", self._collect))

    async def _collect(self) -> float:
        self._may_collect.clear()
        await self._remote.pins.collect()
        await self._may_collect.wait()
        return 0

    async def _send(self, snapshot_id: str) -> None:
        """Until it is stored, or no longer wanted, as when its sandbox has been resumed."""
        retry_s = RETRY_S
        while True:
            try:
                with suppress(NotFoundError):
                    async with self._limit:
                        await self._send_if_wanted(snapshot_id)
                break
            except Exception as error:
                is_a_bug = not isinstance(error, AgentenvError)
                log.error("cannot store the snapshot %s yet: %s", snapshot_id, error, exc_info=is_a_bug)
            await asyncio.sleep(retry_s)
            retry_s = min(2 * retry_s, LONGEST_RETRY_S)
        self._sending.remove(snapshot_id)

    async def _send_if_wanted(self, snapshot_id: str) -> None:
        if snapshot_id in self._wanted and not await self._remote.contents(snapshot_id):
            async with self._catalog.lease() as lease:
                with metrics.operation("store"):
                    await self._remote.send(await lease.get(snapshot_id), lease)
            self._on_stored(snapshot_id)
