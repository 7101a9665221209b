"""Background work on the catalog: cache eviction, garbage collection, and compaction of long layer chains."""

import asyncio
import logging
import time
from collections.abc import Callable

from agentenv_host.plugin.errors import AgentenvError, DamagedError
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.snapshots import compaction
from agentenv_host.snapshots.cache import STEP_SIZE, Cache
from agentenv_host.snapshots.catalog import Catalog

log = logging.getLogger(__name__)

REST_S = 0.5
"""Before a sweep, so that one serves all the changes of this long."""
SMALL_CATALOG = 1000
LISTING_INTERVAL_S = 300
"""Only a listing of storage finds what a crash or a slot has left. Above SMALL_CATALOG snapshots it is this rare."""
RETRY_S = 30


class GarbageCollector:
    def __init__(self, catalog: Catalog, cache: Cache, storage: BlockStorage, after_step: Callable[[], None]) -> None:
        self._after_step = after_step
        self._catalog = catalog
        self._cache = cache
        self._storage = storage
        self._listed_at = time.monotonic()
        self._damaged: set[str] = set()
        """Snapshots that this agent does not try to compact again."""

    async def run_forever(self) -> None:
        while True:
            try:
                await self._sweep(listing=time.monotonic() >= self._listed_at + LISTING_INTERVAL_S)
                await self._compact()
            except Exception as error:
                log.error("garbage collection failed: %s", error, exc_info=not isinstance(error, AgentenvError))
                asyncio.get_running_loop().call_later(RETRY_S, self._catalog.changed.set)
                self._catalog.changed.clear()
            await self._catalog.changed.wait()
            await asyncio.sleep(REST_S)
            self._catalog.changed.clear()

    async def collect(self, *, emptying_cache: bool = False) -> None:
        """Evicts all that no template starts from, and looks at every stored layer."""
        await self._cache.prune()
        if emptying_cache:
            await self._trim(limit_bytes=0)
        await self._sweep(listing=True)

    async def _sweep(self, *, listing: bool) -> None:
        await self._trim()
        while await self._catalog.drop_unreferenced(limit=STEP_SIZE):
            pass
        if (listing or not await self._catalog.has_more_than(SMALL_CATALOG)) and not self._catalog.unsaved:
            # Storage is asked first. A layer leaves its slot only after joining the catalog, so none that is
            # wanted can be missing from both answers.
            suspects = list(await self._storage.detached_layers())
            self._listed_at = time.monotonic()
        else:
            suspects = list(set(await self._catalog.loose_layers()).difference(*self._catalog.unsaved.values()))
        for start in range(0, len(suspects), STEP_SIZE):
            async with self._catalog.freeing:
                if garbage := await self._catalog.unreferenced(suspects[start : start + STEP_SIZE]):
                    await self._storage.delete_layers(garbage)
        self._after_step()

    async def _trim(self, limit_bytes: int | None = None) -> None:
        async with self._catalog.freeing:
            await self._storage.limit_fetched(await self._cache.trim(limit_bytes))

    async def _compact(self) -> None:
        # Oldest first: its run is in all of its descendants too, so one merge shortens them all.
        while snapshot_id := await self._catalog.oldest_too_deep(but=self._damaged):
            try:
                async with self._catalog.lease() as lease:
                    run = compaction.run_to_merge((await lease.get(snapshot_id)).manifest)
                    merged = await self._storage.merge_layers(await lease.new_layer_id(), run)
                    await self._catalog.substitute(run, merged)
            except DamagedError as error:
                log.error("cannot compact snapshot %s: %s", snapshot_id, error)
                self._damaged.add(snapshot_id)
