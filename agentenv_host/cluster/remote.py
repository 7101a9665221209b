"""Uploads a snapshot to the snapshot store, and fetches one from it."""

import asyncio
import tempfile
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from pydantic import ValidationError

from agentenv_host.cluster import layout
from agentenv_host.cluster.layout import LAYERS, MANIFESTS, StoredSnapshot
from agentenv_host.cluster.pins import PINS_AT_ONCE, Pins
from agentenv_host.plugin.errors import ConflictError, SourceError, UnavailableError, host_failure
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.storage import BlockStorage, Layer
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.templates import Template
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.state import metrics
from agentenv_host.state.database import Database

POLL_S = 0.2
PARALLEL_LAYERS = 16
STORED_WITHIN_S = 45
"""Short of the SDKs' own timeout, so that they get our reason."""
_CACHE_IF_NAMED = """
    REPLACE INTO cached_snapshots SELECT ?1, ?2, NULL, ?3, 0 WHERE EXISTS (SELECT 1 FROM templates WHERE source = ?1)
"""
"""Deleting a template's last name evicts it, which would miss one that was being fetched meanwhile."""


class RemoteSnapshots:
    """A layer is known to all nodes by its key, which is its digest. Each has an id of its own for it."""

    def __init__(
        self,
        store: SnapshotStore,
        storage: BlockStorage,
        database: Database,
        home: Path,
        node_id: str,
        timeout_scale: float,
        paced: Callable[[Iterable[bytes]], Iterable[bytes]],
    ) -> None:
        self._store = store
        self._storage = storage
        self._database = database
        self._home = home
        self._scale = timeout_scale
        self._paced = paced
        self.pins = Pins(store, database, node_id)
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._fetches = asyncio.Semaphore(PARALLEL_LAYERS)
        self._renewing, self._transfer_count = asyncio.Lock(), 0

    async def contents(self, snapshot_id: str) -> tuple[str, list[str]] | None:
        """If it is stored: its name there, and the keys of its layers."""
        query = "SELECT key FROM stored_objects WHERE snapshot_id = ? ORDER BY key"
        if not (keys := await self._database.run(lambda db: [key for (key,) in db.execute(query, (snapshot_id,))])):
            return None
        *layers, manifest = keys
        return manifest.removeprefix(f"{MANIFESTS}/"), layers

    async def name_of(self, snapshot_id: str) -> str:
        """That which it has in the store, or will have."""
        return contents[0] if (contents := await self.contents(snapshot_id)) else snapshot_id

    async def stored_names(self) -> set[str]:
        """Of all nodes' snapshots."""
        return layout.manifest_names(await in_own_thread(lambda: self._store.keys(MANIFESTS)))

    async def share_held(self, keys: Sequence[str]) -> float:
        """By size. A layer that is read lazily counts half."""
        query = "SELECT remote FROM known_layers WHERE key = ?"
        rows = await self._database.run(lambda db: [db.execute(query, (key,)).fetchone() for key in keys])
        sizes = [layout.digest_and_size(key)[1] for key in keys]
        return sum(size / (1 + row[0]) for size, row in zip(sizes, rows, strict=True) if row) / (sum(sizes) or 1)

    async def has_template(self, template: Template, wait_s: float) -> bool:
        """For one of this node's own, the store is not asked. `base` is never stored."""

        async def look() -> object:
            if name := template.stored_as:
                return await in_own_thread(lambda: self._store.has(layout.manifest_key(name)))
            return await self.contents(template.snapshot_id or "")

        if template.recipe or not (template.stored_as or template.snapshot_id):
            return False
        deadline = time.monotonic() + wait_s
        while not (found := await look()) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        return bool(found)

    async def take_template(self, template: Template, lease: Lease) -> Snapshot:
        """Another node's, which may still be on its way to the store. It is cached under its source."""
        assert template.source
        assert template.stored_as
        await self.has_template(template, STORED_WITHIN_S * self._scale)
        async with self._lock(template.source):
            if not (snapshot := await lease.cached(template.source)):
                snapshot = await self.take(template.stored_as, lease)
                row = template.source, snapshot.id, time.time()
                await self._database.run(lambda db: db.execute(_CACHE_IF_NAMED, row).close())
            return snapshot

    async def take_if_stored(self, name: str, lease: Lease) -> Snapshot | None:
        is_stored = await in_own_thread(lambda: self._store.has(layout.manifest_key(name)))
        return await self.take(name, lease) if is_stored else None

    async def send(self, snapshot: Snapshot, lease: Lease) -> None:
        """The manifest goes last, so the snapshot is there whole or not at all."""
        async with self._transferring():
            await self._send(snapshot, lease)

    async def take(self, name: str, lease: Lease) -> Snapshot:
        """Only the indexes of its layers are fetched now."""
        async with self._transferring():
            return await self._take(name, lease)

    async def renew_pins(self, lease: Lease) -> None:
        """Pins all afresh, and forgets the objects that have gone meanwhile. What is still wanted is sent again."""

        def forget(keys: list[str], db: Connection) -> None:
            users = "SELECT snapshot_id FROM stored_objects WHERE key = ?"
            for key in keys:
                db.execute(f"DELETE FROM stored_objects WHERE snapshot_id IN ({users})", (key,))
                db.execute("DELETE FROM known_layers WHERE key = ?", (key,))

        async with self._renewing:
            while self._transfer_count:
                await asyncio.sleep(POLL_S)
            keys = await self.pins.pinned_keys()
            for start in range(0, len(keys), PINS_AT_ONCE):
                await self.pins.replace(batch := keys[start : start + PINS_AT_ONCE], lease)
                found = await asyncio.gather(*(in_own_thread(partial(self._store.has, key)) for key in batch))
                gone = [key for key, is_there in zip(batch, found, strict=True) if not is_there]
                await self._database.run(partial(forget, gone))

    @asynccontextmanager
    async def _transferring(self) -> AsyncIterator[None]:
        """No transfer overlaps a renewal of the pins, or it could note as stored what that has found missing."""
        async with self._renewing:
            self._transfer_count += 1
        try:
            yield
        finally:
            self._transfer_count -= 1

    async def _send(self, snapshot: Snapshot, lease: Lease) -> None:
        keys = {layer.id: await self._send_layer(layer, lease) for layer in snapshot.manifest.layers()}
        text = StoredSnapshot(manifest=snapshot.manifest, vmm_state=snapshot.vmm_state, layers=keys).model_dump_json()
        with metrics.phase("manifest"):
            await self.pins.secure([key := layout.manifest_key(snapshot.id)], lease)
            await self.pins.put(key, [text.encode()])
        await self._note_stored(snapshot.id, {key, *keys.values()})

    async def _take(self, name: str, lease: Lease) -> Snapshot:
        await self.pins.secure([key := layout.manifest_key(name)], lease)
        if (text := await in_own_thread(lambda: self._store.get(key))) is None:
            raise UnavailableError("the snapshot is not in the store", hint="the node that made it may be down")
        try:
            stored = StoredSnapshot.model_validate_json(text)
        except ValidationError as error:
            raise SourceError(f"{key} in the store is damaged, or from a newer agent") from error
        if (theirs := stored.manifest.layer_format) != self._storage.layer_format:
            raise ConflictError(f"the snapshot's layers are {theirs}, and this host's {self._storage.layer_format}")

        keys = set(stored.layers.values())
        await self.pins.secure([each for each in keys if not await lease.known_layer(each)], lease)
        fetches = {each: asyncio.create_task(self._take_layer(each, lease)) for each in keys}
        await asyncio.gather(*fetches.values(), return_exceptions=True)  # none may outlast the lease
        ours = {layer_id: fetches[each].result() for layer_id, each in stored.layers.items()}
        snapshot = await lease.add(lambda _: stored.manifest.with_layers(ours), stored.vmm_state)
        await self._note_stored(snapshot.id, {key, *keys})
        return snapshot

    async def _send_layer(self, layer: Layer, lease: Lease) -> str:
        query = f"SELECT key FROM known_layers WHERE layer_id = ? AND key GLOB '{LAYERS}/*'"
        async with self._lock(layer.id):
            if row := await self._database.run(lambda db: db.execute(query, (layer.id,)).fetchone()):
                return str(row[0])
            with host_failure("pack a layer"), tempfile.TemporaryFile(dir=self._home) as scratch:
                with metrics.phase("pack"):
                    blob = await self._storage.export_layer(layer, scratch)
                await self.pins.secure([key := layout.layer_key(blob.digest, blob.size)], lease)
                with metrics.phase("upload"):
                    if not await in_own_thread(lambda: self._store.has(key)):
                        await self.pins.put(key, self._paced(blob.chunks()))
            async with self._lock(key):
                if not await lease.known_layer(key):  # a lazy layer's entry is what keeps its pin
                    await lease.remember_layer(key, layer)
            return key

    async def _take_layer(self, key: str, lease: Lease) -> Layer:
        async with self._lock(key), self._fetches:
            if not (layer := await lease.known_layer(key)):
                blob = self._store.blob(key, *layout.digest_and_size(key))
                layer = await self._storage.import_layer(await lease.new_layer_id(), blob)
                await lease.remember_layer(key, layer)
            return layer

    async def _note_stored(self, snapshot_id: str, keys: set[str]) -> None:
        rows = [(snapshot_id, key) for key in keys]
        await self._database.run(lambda db: db.executemany("REPLACE INTO stored_objects VALUES (?, ?)", rows).close())

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())
