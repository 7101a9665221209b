"""Collection that needs no lock, and no clocks that agree.

An object lives while any node has a pin on it, and the last to take its pin away deletes it. Each side writes before
it reads, so of two that meet at least one sees the other:

    to use an object:     put a pin;    wait out the sweeps that name it;  only then look whether it is there
    to delete an object:  put a sweep;  look for pins;                     delete it if it has none
"""

import asyncio
import time
from collections.abc import Collection
from functools import partial

from agentenv_host.database import Database
from agentenv_host.depot.layout import LAYERS, MANIFESTS, PINS, SWEEPS, Sweep
from agentenv_host.ids import new_id
from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.snapshots.catalog import Hold

SWEEP_S = 30
"""A sweep deletes nothing later than this after it began."""
ABANDONED_AFTER_S = 300
"""Far enough beyond that for its last request to have landed."""
KEYS_PER_SWEEP = 100
POLL_S = 0.1

_RELIED_ON = f"SELECT key FROM stored_objects UNION SELECT key FROM known_layers WHERE key GLOB '{LAYERS}/*'"


class Pins:
    def __init__(self, store: SnapshotStore, database: Database, node_id: str) -> None:
        self._store = store
        self._database = database
        self._node_id = node_id
        self._collecting = asyncio.Lock()
        self._first_seen: dict[str, float] = {}

    async def secure(self, keys: Collection[str], hold: Hold) -> None:
        """Those that exist on return last as long as the hold does, or as the catalog then refers to them."""
        async with self._collecting:  # or our own pin could be on its way out
            await hold.keep_objects(keys)
        rows = [(key,) for key in keys]
        await self._database.run(lambda db: db.executemany("INSERT OR IGNORE INTO pins VALUES (?)", rows).close())
        await asyncio.gather(*(in_own_thread(partial(self._store.put, self._pin(key), ())) for key in keys))
        while await in_own_thread(lambda: self._is_being_swept(set(keys))):
            await asyncio.sleep(POLL_S)

    async def collect(self) -> None:
        """Take away the pins that this node no longer needs. Manifests go first, so none outlasts its layers."""
        query = f"""
            SELECT key FROM pins WHERE key NOT IN ({_RELIED_ON} UNION SELECT id FROM holds)
            ORDER BY key GLOB '{MANIFESTS}/*' DESC LIMIT {KEYS_PER_SWEEP}
        """
        while True:
            async with self._collecting:
                if not (rows := await self._database.run(lambda db: db.execute(query).fetchall())):
                    return
                await self._forget(await in_own_thread(partial(self._sweep, [key for (key,) in rows])))

    async def _forget(self, keys: list[str]) -> None:
        rows = [(key,) for key in keys]
        await self._database.run(lambda db: db.executemany("DELETE FROM pins WHERE key = ?", rows).close())

    def _sweep(self, keys: list[str]) -> list[str]:
        """Returns those that it had time for."""
        store, deadline, done = self._store, time.monotonic() + SWEEP_S, []
        for interrupted in store.keys(f"{SWEEPS}/{self._node_id}"):
            store.delete(interrupted)
        store.put(sweep := f"{SWEEPS}/{self._node_id}/{new_id()}", [Sweep(keys=keys).model_dump_json().encode()])
        for key in keys:
            store.delete(self._pin(key))
            is_garbage = not store.keys(f"{PINS}/{key}")
            if time.monotonic() > deadline:
                break
            if is_garbage:
                store.delete(key)
            done.append(key)
        store.delete(sweep)
        if not done:
            raise UnavailableError(f"the snapshot store took over {SWEEP_S} s to begin a collection")
        return done

    def _is_being_swept(self, keys: set[str]) -> bool:
        for name in self._store.keys(SWEEPS):
            text = self._store.get(name)
            if text and not keys.isdisjoint(Sweep.model_validate_json(text).keys):
                # One of our own is over: a collection that names these keys cannot begin while they are held.
                is_ours = name.startswith(f"{SWEEPS}/{self._node_id}/")
                if (
                    not is_ours
                    and time.monotonic() < self._first_seen.setdefault(name, time.monotonic()) + ABANDONED_AFTER_S
                ):
                    return True
                self._store.delete(name)
        return False

    def _pin(self, key: str) -> str:
        return f"{PINS}/{key}/{self._node_id}"
