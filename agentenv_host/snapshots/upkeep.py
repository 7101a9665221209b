"""Background work on the catalog: trimming the cache, collecting what nothing refers to, and compacting long chains."""

import asyncio
import logging

from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.snapshots import compaction
from agentenv_host.snapshots.cache import Cache
from agentenv_host.snapshots.catalog import Catalog

log = logging.getLogger(__name__)

GATHER_S = 0.5
"""A pass looks at every layer, so one pass serves all the changes of this long."""
RETRY_S = 30


class Upkeep:
    def __init__(self, catalog: Catalog, cache: Cache, storage: BlockStorage) -> None:
        self._catalog = catalog
        self._cache = cache
        self._storage = storage
        self._collecting = asyncio.Lock()

    async def run_forever(self) -> None:
        while True:
            try:
                await self.collect()
                await self._compact()
            except Exception as error:
                log.error("upkeep of snapshots failed: %s", error, exc_info=not isinstance(error, AgentenvError))
                asyncio.get_running_loop().call_later(RETRY_S, self._catalog.changed.set)
                self._catalog.changed.clear()
            await self._catalog.changed.wait()
            await asyncio.sleep(GATHER_S)
            self._catalog.changed.clear()

    async def collect(self, *, emptying_cache: bool = False) -> None:
        async with self._collecting:
            if emptying_cache:
                await self._storage.limit_fetched(await self._cache.trim(limit_bytes=0))
            await self._storage.limit_fetched(await self._cache.trim())
            await self._catalog.drop_unreferenced()
            # Storage is asked first. A layer leaves its slot only after joining the catalog, so none that is
            # wanted can be missing from both answers.
            detached = await self._storage.detached_layers()
            if garbage := await self._catalog.unreferenced(detached):
                await self._storage.delete_layers(garbage)

    async def _compact(self) -> None:
        # Oldest first: its run is in all of its descendants too, so one merge shortens them all.
        while snapshot_id := await self._catalog.oldest_too_deep():
            async with self._catalog.hold() as hold:
                run = compaction.run_to_merge((await hold.get(snapshot_id)).manifest)
                merged = await self._storage.merge_layers(await hold.new_layer_id(), run)
                await self._catalog.substitute(run, merged)
