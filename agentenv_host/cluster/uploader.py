"""Uploads snapshots in the background, and deletes what no node needs any more.

Templates, named snapshots and volumes are *urgent*, and go at once. A paused sandbox goes once it has been paused for
`store.upload_paused_after_s`, unless someone asks for it first, which makes it urgent too.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from agentenv_host.cluster.pins import REPEAT_S
from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.plugin.errors import AgentenvError, NotFoundError
from agentenv_host.plugin.periodic import repeat
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state import metrics
from agentenv_host.state.config import Config
from agentenv_host.state.database import Database

log = logging.getLogger(__name__)

PARALLEL_SNAPSHOTS = 4
"""Of the urgent ones, and again of the rest, so that no urgent one queues behind a backlog of pauses."""
RETRY_S = 2
LONGEST_RETRY_S = 60
POLL_S = 1
"""While a pause is too young to upload."""
_UNSENT = """
    SELECT id, (
        SELECT min(record ->> 'end_at') FROM sandboxes WHERE snapshot_id = unsent.id AND stopped = 1
        AND record ->> 'paused'
        AND NOT EXISTS (SELECT 1 FROM templates WHERE snapshot_id = unsent.id AND recipe IS NULL)
        AND NOT EXISTS (SELECT 1 FROM kept_snapshots WHERE snapshot_id = unsent.id)
    ) AS paused_at FROM unsent_snapshots AS unsent ORDER BY paused_at
"""
"""`paused_at` is NULL for one that is more than a paused sandbox."""


class Uploader:
    def __init__(self, remote: RemoteSnapshots, catalog: Catalog, database: Database, config: Config) -> None:
        self._remote = remote
        self._catalog = catalog
        self._database = database
        self._config = config
        self._limits = {is_urgent: asyncio.Semaphore(PARALLEL_SNAPSHOTS) for is_urgent in (True, False)}
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._requested: set[str] = set()
        self._due: dict[str, bool] = {}
        """Whether each is urgent."""
        self._sending: set[tuple[str, bool]] = set()
        self._may_send, self._may_collect = asyncio.Event(), asyncio.Event()

    def wake(self) -> None:
        """The catalog has changed."""
        self._may_send.set()
        self._may_collect.set()

    def request(self, snapshot_id: str) -> None:
        """Someone needs that paused sandbox's snapshot in the store."""
        if snapshot_id not in self._requested:
            self._requested.add(snapshot_id)
            self._may_send.set()

    async def upload(self, snapshot_id: str) -> None:
        """Now, unless it is stored already."""
        async with self._locks.setdefault(snapshot_id, asyncio.Lock()):
            if not await self._remote.contents(snapshot_id):
                async with self._catalog.lease() as lease:
                    with metrics.operation("store"):
                        await self._remote.send(await lease.get(snapshot_id), lease)

    async def run_forever(self, on_stored: Callable[[str], None]) -> None:
        async def look() -> float:
            self._may_send.clear()
            some_are_young = await self._find_due()
            for upload in self._due.items():
                if upload not in self._sending:
                    self._sending.add(upload)
                    tasks.create_task(self._send(*upload, on_stored))
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S if some_are_young else None):
                    await self._may_send.wait()
            return 0

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(repeat("look for snapshots to store", look))
            tasks.create_task(repeat("collect in the snapshot store", self._collect))

    async def _find_due(self) -> bool:
        """Says whether any others are unsent."""
        requested, now = set(self._requested), time.time()
        unsent = dict(await self._database.run(lambda db: db.execute(_UNSENT).fetchall(), durable=False))
        self._requested -= requested - unsent.keys()
        self._due = {}
        for snapshot_id, paused_at in unsent.items():
            is_urgent = paused_at is None or snapshot_id in self._requested
            if is_urgent or abs(now - paused_at) >= self._config.store.upload_paused_after_s:  # a clock may go back
                self._due[snapshot_id] = is_urgent
        return len(self._due) < len(unsent)

    async def _collect(self) -> float:
        self._may_collect.clear()
        must_repeat = await self._remote.pins.collect()
        with suppress(TimeoutError):
            async with asyncio.timeout(REPEAT_S if must_repeat else None):
                await self._may_collect.wait()
        return 0

    async def _send(self, snapshot_id: str, is_urgent: bool, on_stored: Callable[[str], None]) -> None:
        """Until it is stored, or no longer due, as when its sandbox has been resumed."""
        retry_s = RETRY_S
        while True:
            try:
                with suppress(NotFoundError):
                    async with self._limits[is_urgent]:
                        if self._due.get(snapshot_id) == is_urgent:
                            await self.upload(snapshot_id)
                            on_stored(snapshot_id)
                break
            except Exception as error:
                is_a_bug = not isinstance(error, AgentenvError)
                log.error("cannot store the snapshot %s yet: %s", snapshot_id, error, exc_info=is_a_bug)
            await asyncio.sleep(retry_s)
            retry_s = min(2 * retry_s, LONGEST_RETRY_S)
        self._sending.remove((snapshot_id, is_urgent))
