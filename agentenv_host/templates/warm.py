"""An image is only a disk. Its memory is a cache: the image is booted once for each platform and size of
VM, and every create after that restores the capture."""

import asyncio
import logging
import weakref

from agentenv_host.database import Database
from agentenv_host.ids import new_id, new_token
from agentenv_host.sandboxes.capture import Capturer, Lineage
from agentenv_host.sandboxes.envd_client import Identity
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.snapshots.manifest import Size

log = logging.getLogger(__name__)


class WarmSnapshots:
    def __init__(self, database: Database, launcher: Launcher, capturer: Capturer) -> None:
        self._database = database
        self._launcher = launcher
        self._capturer = capturer
        self._locks = weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    async def of(self, image: Snapshot, size: Size, hold: Hold) -> Snapshot:
        """However many ask at once, the image is booted once."""
        key = image.id, f"{size.model_dump_json()} {(await self._launcher.boot_platform()).model_dump_json()}"
        if not (snapshot_id := await self._find(key)):
            async with self._locks.setdefault(key, asyncio.Lock()):
                snapshot_id = await self._find(key) or await self._make(image, size, key, hold)
        return await hold.get(snapshot_id)

    async def _find(self, key: tuple[str, str]) -> str | None:
        query = "SELECT snapshot_id FROM warm_snapshots WHERE image_id = ? AND variant = ?"
        row = await self._database.run(lambda db: db.execute(query, key).fetchone())
        return row[0] if row else None

    async def _make(self, image: Snapshot, size: Size, key: tuple[str, str], hold: Hold) -> str:
        log.info("booting an image to make its snapshot for %d vCPU and %d MiB", size.cpu_count, size.memory_mib)
        identity = Identity(new_id(), new_token(), image.manifest.defaults)
        instance = await self._launcher.start(identity, image, size, boot=True)
        try:
            await instance.envd.warm_up(identity)
            await instance.envd.sync()
            capturing = self._capturer.capture(instance, Lineage(image.id, None), identity.defaults, hold, last=True)
            async with capturing as captured:
                row = *key, captured.snapshot.id
                await self._database.run(
                    lambda db: db.execute("INSERT INTO warm_snapshots VALUES (?, ?, ?)", row).close()
                )
            return captured.snapshot.id
        finally:
            await self._launcher.stop(instance, "its snapshot was taken")
