"""Collection is safe while other nodes upload, in whatever order their requests reach the store."""

import asyncio
import random
import threading
import time
from contextlib import AsyncExitStack

import pytest

from agentenv_host.cluster import pins
from agentenv_host.cluster.layout import Sweep
from agentenv_host.cluster.pins import Pins
from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import open_database
from agentenv_plugins.s3.folder import FolderStore

KEY = "layers/sha256-00-1"


class Gated(FolderStore):
    """Stops just before it deletes the object, when it has already found no pin on it."""

    def __init__(self, root):
        super().__init__(root)
        self.arrived, self.go_on = threading.Event(), threading.Event()

    def delete(self, key):
        if key == KEY:
            self.arrived.set()
            self.go_on.wait()
        super().delete(key)


class Jittery(FolderStore):
    def __init__(self, root, seed):
        super().__init__(root)
        self._random = random.Random(seed)

    def _reaching(self):
        time.sleep(self._random.choice([0, 0, 0.001, 0.005]))
        return super()._reaching()


class Node:
    def __init__(self, store, database, name):
        self.store, self.catalog = store, Catalog(database)
        self._new_pins = lambda: Pins(store, database, name)

    async def restart(self):
        self.pins = self._new_pins()
        await self.pins.start()

    async def use(self, meanwhile=0):
        """As a sender does. Says whether the object was still there at the end."""
        async with self.catalog.lease() as lease:
            await self.pins.secure([KEY], lease)
            if not await asyncio.to_thread(self.store.has, KEY):
                await self.pins.put(KEY, [b"x"])
            await asyncio.sleep(meanwhile)
            return await asyncio.to_thread(self.store.has, KEY)


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "POLL_S", 0.002)
    async with AsyncExitStack() as stack:

        async def make(name, store):
            await store.start()
            (tmp_path / name).mkdir()
            made = Node(store, await stack.enter_async_context(open_database(tmp_path / name)), name)
            await made.catalog.start()
            await made.restart()
            return made

        yield make


async def test_an_object_goes_with_its_last_pin(node, tmp_path):
    a, b = [await node(name, FolderStore(tmp_path)) for name in "ab"]
    await asyncio.gather(a.use(), b.use())
    await a.pins.collect()
    assert a.store.has(KEY)
    assert [name.rpartition("-")[0] for name in a.store.keys("pins")] == [f"pins/{KEY}/b"]
    await b.pins.collect()
    assert [key for folder in ("layers", "pins", "sweeps") for key in a.store.keys(folder)] == []


async def test_a_sender_waits_for_a_deletion_that_has_been_decided_and_then_sends_again(node, tmp_path):
    a, b = await node("a", Gated(tmp_path)), await node("b", FolderStore(tmp_path))
    await a.use()
    collecting = asyncio.create_task(a.pins.collect())
    await asyncio.to_thread(a.store.arrived.wait)
    using = asyncio.create_task(b.use())
    await asyncio.wait([using], timeout=0.2)
    a.store.go_on.set()
    await asyncio.gather(collecting, using)
    assert b.store.has(KEY)


async def test_the_sweep_of_a_dead_node_is_waited_out(node, tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "ABANDONED_AFTER_S", 0.05)
    a = await node("a", FolderStore(tmp_path))
    a.store.put("sweeps/dead-1", [Sweep(keys=[KEY]).model_dump_json().encode()])
    assert await a.use()
    assert a.store.keys("sweeps") == []


async def test_no_node_loses_an_object_that_it_holds(node, tmp_path):
    async def churn(each):
        for _ in range(15):
            assert await each.use(meanwhile=0.005)
            await each.pins.collect()

    await asyncio.gather(*[churn(await node(f"n{seed}", Jittery(tmp_path, seed))) for seed in range(3)])
    assert not FolderStore(tmp_path).has(KEY)


async def test_requests_that_land_after_they_timed_out_harm_nothing(node, tmp_path):
    class Late(FolderStore):
        def delete(self, key):
            if not late:
                late.append(key)
                raise UnavailableError("timed out")
            super().delete(key)

    late, a = [], await node("a", Late(tmp_path))
    await a.use()
    with pytest.raises(UnavailableError):
        await a.pins.collect()
    async with a.catalog.lease() as lease:
        await a.pins.secure([KEY], lease)
        a.store.delete(late[0])
        await a.pins.collect()
        assert a.store.has(KEY)


async def test_a_sweep_that_timed_out_is_looked_for_only_while_it_may_land(node, tmp_path, monkeypatch):
    class Slow(FolderStore):
        def put(self, key, chunks):
            if key.startswith("sweeps/") and not late:
                late.append((key, chunks))
                raise UnavailableError("timed out")
            super().put(key, chunks)

        def keys(self, folder):
            listed.append(folder)
            return super().keys(folder)

    late, listed, a = [], [], await node("a", Slow(tmp_path))
    await a.use()
    with pytest.raises(UnavailableError):
        await a.pins.collect()
    await a.pins.collect()
    a.store.put(*late[0])
    monkeypatch.setattr(pins, "ABANDONED_AFTER_S", 0)
    await a.pins.collect()
    assert a.store.keys("sweeps") == []

    listed.clear()
    await a.pins.collect()
    assert listed == []


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("folder", ["pins/", "layers/"])
async def test_a_write_that_lands_after_its_collection_is_collected_too(node, tmp_path, monkeypatch, folder, restarts):
    class Late(FolderStore):
        def put(self, key, chunks):
            if key.startswith(folder) and not late:
                late.append((key, chunks))
                raise UnavailableError("timed out")
            super().put(key, chunks)

    monkeypatch.setattr(pins, "REPEAT_S", 0)
    late, a = [], await node("a", Late(tmp_path))
    with pytest.raises(UnavailableError):
        await a.use()
    if restarts:
        await a.restart()
    assert await a.pins.collect()
    a.store.put(*late[0])
    monkeypatch.setattr(pins, "ABANDONED_AFTER_S", 0)
    assert not await a.pins.collect()
    assert [key for folder in ("layers", "pins", "sweeps") for key in a.store.keys(folder)] == []
