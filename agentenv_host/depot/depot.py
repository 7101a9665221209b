"""Sending a snapshot to the store, and taking one in from it."""

import asyncio
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from agentenv_host import metrics
from agentenv_host.database import Database
from agentenv_host.depot import layout
from agentenv_host.depot.layout import LAYERS, MANIFESTS, StoredSnapshot
from agentenv_host.depot.pins import Pins
from agentenv_host.plugin.errors import ConflictError, SourceError, UnavailableError, host_failure
from agentenv_host.plugin.storage import BlockStorage, Layer
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.snapshots.catalog import Hold, Snapshot

POLL_S = 0.2
PARALLEL_LAYERS = 16


class Depot:
    """A layer is known to all nodes by its key, which is its digest. Each has an id of its own for it."""

    def __init__(self, store: SnapshotStore, storage: BlockStorage, database: Database, home: Path, node_id: str):
        self._store = store
        self._storage = storage
        self._database = database
        self._home = home
        self.pins = Pins(store, database, node_id)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._takings = asyncio.Semaphore(PARALLEL_LAYERS)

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

    async def share_held(self, keys: Sequence[str]) -> float:
        """By size. A layer that is read lazily counts half."""
        query = "SELECT remote FROM known_layers WHERE key = ?"
        rows = await self._database.run(lambda db: [db.execute(query, (key,)).fetchone() for key in keys])
        sizes = [layout.digest_and_size(key)[1] for key in keys]
        return sum(size / (1 + row[0]) for size, row in zip(sizes, rows, strict=True) if row) / (sum(sizes) or 1)

    async def is_stored(self, name: str, patience_s: float, *, is_ours: bool) -> bool:
        """Of one of this node's own snapshots, `name` is the id, and the store is not asked."""

        async def look() -> object:
            key = layout.manifest_key(name)
            return await (self.contents(name) if is_ours else in_own_thread(lambda: self._store.has(key)))

        deadline = time.monotonic() + patience_s
        while not (found := await look()) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        return bool(found)

    async def send(self, snapshot: Snapshot, hold: Hold) -> None:
        """The manifest goes last, so the snapshot is there whole or not at all."""
        keys = {layer.id: await self._send_layer(layer, hold) for layer in snapshot.manifest.layers()}
        text = StoredSnapshot(manifest=snapshot.manifest, vmm_state=snapshot.vmm_state, layers=keys).model_dump_json()
        with metrics.phase("manifest"):
            await self.pins.secure([key := layout.manifest_key(snapshot.id)], hold)
            await in_own_thread(lambda: self._store.put(key, [text.encode()]))
        await self._note_stored(snapshot.id, {key, *keys.values()})

    async def take(self, name: str, hold: Hold) -> Snapshot:
        """Only the indexes of its layers are fetched now."""
        await self.pins.secure([key := layout.manifest_key(name)], hold)
        if (text := await in_own_thread(lambda: self._store.get(key))) is None:
            raise UnavailableError("the snapshot is not in the store", hint="the node that made it may be down")
        try:
            stored = StoredSnapshot.model_validate_json(text)
        except ValidationError as error:
            raise SourceError(f"{key} in the store is damaged, or from a newer agent") from error
        if (theirs := stored.manifest.layer_format) != self._storage.layer_format:
            raise ConflictError(f"the snapshot's layers are {theirs}, and this host's {self._storage.layer_format}")

        keys = set(stored.layers.values())
        await self.pins.secure([each for each in keys if not await hold.known_layer(each)], hold)
        takings = {each: asyncio.create_task(self._take_layer(each, hold)) for each in keys}
        await asyncio.gather(*takings.values(), return_exceptions=True)  # none may outlast the hold
        ours = {layer_id: takings[each].result() for layer_id, each in stored.layers.items()}
        snapshot = await hold.add(lambda _: stored.manifest.with_layers(ours), stored.vmm_state)
        await self._note_stored(snapshot.id, {key, *keys})
        return snapshot

    async def _send_layer(self, layer: Layer, hold: Hold) -> str:
        query = f"SELECT key FROM known_layers WHERE layer_id = ? AND key GLOB '{LAYERS}/*'"
        async with self._turn(layer.id):
            if row := await self._database.run(lambda db: db.execute(query, (layer.id,)).fetchone()):
                return str(row[0])
            with host_failure("pack a layer"), tempfile.TemporaryFile(dir=self._home) as scratch:
                with metrics.phase("pack"):
                    blob = await self._storage.export_layer(layer, scratch)
                await self.pins.secure([key := layout.layer_key(blob.digest, blob.size)], hold)
                with metrics.phase("upload"):
                    if not await in_own_thread(lambda: self._store.has(key)):
                        await in_own_thread(lambda: self._store.put(key, blob.chunks()))
            async with self._turn(key):
                if not await hold.known_layer(key):  # a lazy layer's entry is what keeps its pin
                    await hold.remember_layer(key, layer)
            return key

    async def _take_layer(self, key: str, hold: Hold) -> Layer:
        async with self._turn(key), self._takings:
            if not (layer := await hold.known_layer(key)):
                blob = self._store.blob(key, *layout.digest_and_size(key))
                layer = await self._storage.import_layer(await hold.new_layer_id(), blob)
                await hold.remember_layer(key, layer)
            return layer

    async def _note_stored(self, snapshot_id: str, keys: set[str]) -> None:
        rows = [(snapshot_id, key) for key in keys]
        await self._database.run(lambda db: db.executemany("REPLACE INTO stored_objects VALUES (?, ?)", rows).close())

    def _turn(self, name: str) -> asyncio.Lock:
        return self._turns.setdefault(name, asyncio.Lock())
