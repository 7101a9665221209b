"""Garbage collection in the snapshot store, with no lock and no clocks that agree.

An object lives while any node has a pin on it, and the last to take its pin away deletes it. Each side writes before
it reads, so of two that meet at least one sees the other:

    to use an object:     put a pin;    wait out the sweeps that name it;  only then look whether it is there
    to delete an object:  put a sweep;  look for pins;                     delete it if it has none

A request that has timed out may still land. So no pin's name is used twice, and a sweep outlasts its deletions. And
after a failed write of a pin or its object, that pin is taken away again and again, until the write can no longer land.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from functools import partial
from sqlite3 import Connection

from agentenv_host.cluster.layout import LAYERS, MANIFESTS, PINS, SWEEPS, Sweep, pinned_key
from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.state.database import Database
from agentenv_host.state.ids import new_id

SWEEP_S = 30
"""A sweep deletes nothing later than this after it began."""
ABANDONED_AFTER_S = 300
"""Far enough beyond that for its last request to have landed."""
PINS_AT_ONCE = 100
POLL_S = 0.1
REPEAT_S = 10

_DOOM = "UPDATE pins SET doomed = TRUE WHERE key IN (SELECT id FROM unused_objects EXCEPT SELECT id FROM leases)"
_DOOMED = f"""
    SELECT name, key FROM pins WHERE doomed AND doomed = 1 ORDER BY key GLOB '{MANIFESTS}/*' DESC LIMIT {PINS_AT_ONCE}
"""
_DOOM_AGAIN = "UPDATE pins SET doomed = 1 WHERE doomed AND doomed = 2"
"""2 marks a pin that has been taken away, and will be again."""


class Pins:
    def __init__(self, store: SnapshotStore, database: Database, node_id: str) -> None:
        self._store = store
        self._database = database
        self._node_id = node_id
        self._first_seen: dict[str, float] = {}
        self._harmless: dict[str, float] = {}
        """Our sweeps that may be in the store, but under which nothing is being deleted, and when each failed."""
        self._in_doubt: dict[str, float] = {}
        """When a write of each object, or of a pin on it, last failed."""
        self._repeat_at = 0.0
        self._collecting = asyncio.Lock()

    async def start(self) -> None:
        """A pin that nothing uses may be of a transfer that the last agent was killed in, whose writes may yet land."""
        unused = await self._database.run(lambda db: [key for (key,) in db.execute("SELECT id FROM unused_objects")])
        self._in_doubt = dict.fromkeys(unused, time.monotonic())

    async def secure(self, keys: Collection[str], lease: Lease) -> None:
        """Those that exist on return last as long as the lease does, or as the catalog then refers to them."""

        def pin_for(db: Connection, key: str) -> str:
            if row := db.execute("SELECT name FROM pins WHERE key = ? AND NOT doomed", (key,)).fetchone():
                return str(row[0])
            return self._add(db, key)

        await lease.keep(keys)
        await self._put_pins(keys, await self._database.run(lambda db: [pin_for(db, key) for key in keys]))

    async def replace(self, keys: Collection[str], lease: Lease) -> None:
        """As `secure`, but with new pins, since another node may take the old ones away at any time."""
        await lease.keep(keys)
        names = await self._database.run(lambda db: [self._add(db, key) for key in keys])
        await self._put_pins(keys, names)
        rows, statement = list(zip(keys, names, strict=True)), "UPDATE pins SET doomed = 1 WHERE key = ? AND name != ?"
        await self._database.run(lambda db: db.executemany(statement, rows).close())

    async def pinned_keys(self) -> list[str]:
        query = "SELECT DISTINCT key FROM pins WHERE NOT doomed"
        return await self._database.run(lambda db: [key for (key,) in db.execute(query)])

    async def of_node(self, node_id: str) -> list[str]:
        names = await in_own_thread(lambda: self._store.keys(PINS))
        return [name for name in names if name.rpartition("/")[2].startswith(f"{node_id}-")]

    async def free(self, names: Collection[str]) -> None:
        """Takes away a removed node's pins, and collects what it had unpinned but not swept.

        They first become this node's own doomed pins, so that no object is left behind if this is cut short.
        """

        def unpinned() -> set[str]:
            objects = {*self._store.keys(MANIFESTS), *self._store.keys(LAYERS)}
            return objects.difference(map(pinned_key, self._store.keys(PINS)))

        rows = [(name, pinned_key(name)) for name in (*names, *map(self._new_name, await in_own_thread(unpinned)))]
        await self._database.run(lambda db: db.executemany("REPLACE INTO pins VALUES (?, ?, 1)", rows).close())
        await self.collect()

    def _new_name(self, key: str) -> str:
        return f"{PINS}/{key}/{self._node_id}-{new_id()}"

    def _add(self, db: Connection, key: str) -> str:
        db.execute("INSERT INTO pins VALUES (?, ?, FALSE)", (name := self._new_name(key), key))
        return name

    async def _put_pins(self, keys: Collection[str], names: list[str]) -> None:
        puts = [asyncio.create_task(self.put(key, (), pin=name)) for key, name in zip(keys, names, strict=True)]
        await asyncio.gather(*puts, return_exceptions=True)  # none may outlast the lease
        for put in puts:
            put.result()
        deadline = time.monotonic() + SWEEP_S
        while len(keys) > 0 and await in_own_thread(lambda: self._is_being_swept(set(keys))):
            if time.monotonic() > deadline:
                raise UnavailableError("a collection in the snapshot store has stalled", hint="try again in 5 minutes")
            await asyncio.sleep(POLL_S)

    async def put(self, key: str, chunks: Iterable[bytes], *, pin: str | None = None) -> None:
        """Writes an object that has been secured, or else that pin on it."""
        try:
            await in_own_thread(partial(self._store.put, pin or key, chunks))
        except BaseException:
            self._in_doubt[key] = time.monotonic()
            raise

    async def collect(self) -> bool:
        """Take away the pins that this node no longer needs. Manifests go first, so none outlasts its layers.

        Says whether to call it again after REPEAT_S, even if nothing changes.
        """
        async with self._collecting:
            return await self._collect()

    async def _collect(self) -> bool:
        if (now := time.monotonic()) >= self._repeat_at:
            self._repeat_at = now + REPEAT_S
            self._in_doubt = {key: at for key, at in self._in_doubt.items() if at > now - ABANDONED_AFTER_S}
            await self._database.run(lambda db: db.execute(_DOOM_AGAIN).close())
        while doomed := await self._database.run(lambda db: db.execute(_DOOM).execute(_DOOMED).fetchall()):
            keys_by_pin = dict(doomed)
            done = await in_own_thread(partial(self._unpin, keys_by_pin))
            await self._forget({name: keys_by_pin[name] in self._in_doubt for name in done})
        if self._harmless:
            landed_by_now = time.monotonic() - ABANDONED_AFTER_S
            await in_own_thread(lambda: self._is_being_swept(set()))
            self._harmless = {name: at for name, at in self._harmless.items() if at > landed_by_now}
        return bool(self._in_doubt)

    async def _forget(self, is_in_doubt: dict[str, bool]) -> None:
        def forget(db: Connection) -> None:
            db.executemany("UPDATE pins SET doomed = 2 WHERE name = ? AND ?", is_in_doubt.items())
            db.executemany("DELETE FROM pins WHERE name = ? AND NOT ?", is_in_doubt.items())

        await self._database.run(forget)

    def _unpin(self, keys_by_pin: dict[str, str]) -> list[str]:
        """Returns the pins that it is done with."""
        for name in keys_by_pin:
            self._store.delete(name)
        garbage = [key for key in keys_by_pin.values() if not self._is_pinned(key)]
        left = self._sweep(garbage) if garbage else []
        return [name for name, key in keys_by_pin.items() if key not in left]

    def _sweep(self, keys: list[str]) -> list[str]:
        """Returns those that it had no time for."""
        name, deadline, left = f"{SWEEPS}/{self._node_id}-{new_id()}", time.monotonic() + SWEEP_S, keys[::-1]
        is_deleting = False
        try:
            self._store.put(name, [Sweep(keys=keys).model_dump_json().encode()])
            while left:
                is_garbage = not self._is_pinned(left[-1])
                if time.monotonic() > deadline:
                    break
                if is_deleting := is_garbage:
                    self._store.delete(left[-1])
                is_deleting = False
                left.pop()
            self._store.delete(name)
        except UnavailableError:
            if not is_deleting:
                self._harmless[name] = time.monotonic()
            raise
        return left

    def _is_pinned(self, key: str) -> bool:
        return bool(self._store.keys(f"{PINS}/{key}"))

    def _is_being_swept(self, keys: set[str]) -> bool:
        """Also removes the sweeps that are over."""
        names, now = self._store.keys(SWEEPS), time.monotonic()
        seen_at = self._first_seen = {name: self._first_seen.get(name, now) for name in names}
        for name in names:
            if name in self._harmless or now > seen_at[name] + ABANDONED_AFTER_S:
                self._store.delete(name)
            elif (text := self._store.get(name)) and not keys.isdisjoint(Sweep.model_validate_json(text).keys):
                return True
        return False
