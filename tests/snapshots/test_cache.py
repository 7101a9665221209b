"""After any changes, by the agent or with plain SQL, bookkeeping, eviction and collection agree with a recount."""

import itertools
import random
import sqlite3
from contextlib import AsyncExitStack, closing
from types import SimpleNamespace

import pytest

from agentenv_host.plugin.storage import Layer
from agentenv_host.plugin.templates import Template
from agentenv_host.sandboxes.records import RecordStore
from agentenv_host.snapshots import cache, catalog, gc
from agentenv_host.snapshots.cache import Cache
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import open_database
from agentenv_host.templates.job_table import JobTable
from agentenv_host.templates.names import TemplateNames
from agentenv_host.vm.guest_files import GuestStore
from tests.sandboxes.test_many_paused import Storage, record_of
from tests.snapshots.recount import Recount
from tests.snapshots.test_compaction import EMPTY

PLAIN_SQL = (
    "DELETE FROM sandboxes WHERE id = :name",
    "DELETE FROM templates WHERE name = :name",
    "DELETE FROM cached_snapshots WHERE key = :name",
    "UPDATE templates SET snapshot_id = :snapshot, source = NULL, build_id = :name WHERE name = :name",
    "UPDATE sandboxes SET record = json_set(record, '$.paused', json('true')) "
    "WHERE id = :name AND memory_snapshot_id IS NULL",
    "INSERT OR IGNORE INTO stored_objects VALUES (:snapshot, 'layers/' || :name)",
    "DELETE FROM stored_objects WHERE key = 'layers/' || :name",
    "INSERT OR IGNORE INTO pins VALUES (:snapshot, 'layers/' || :name, FALSE)",
    "UPDATE pins SET doomed = TRUE WHERE name = :snapshot",
    "DELETE FROM pins WHERE key = 'layers/' || :name",
)


class Home:
    """Each `do_` method makes one random change. Names are few, so they are often replaced."""

    def __init__(self, folder, database, other_connection, rng):
        self.folder, self.database, self.other_connection, self.rng = folder, database, other_connection, rng
        self.catalog, self.storage, self.held = Catalog(database), Storage([]), AsyncExitStack()
        self.names, self.numbers = TemplateNames(database, self.catalog), itertools.count()

    async def column(self, what):
        return await self.database.run(lambda db: [value for (value,) in db.execute(f"SELECT {what}")])

    async def any_snapshot(self, lease):
        """Half are new, and have some of an older one's layers under their own."""
        ids = await self.column("id FROM snapshots ORDER BY rowid")
        older = await lease.get(self.rng.choice(ids)) if ids else None
        if older and self.rng.random() < 0.5:
            return older
        below = older.manifest.image[: self.rng.randint(0, 4)] if older else ()
        own = [self.new_layer() for _ in range(self.rng.randint(0 if below else 1, 2))]
        return await lease.add(lambda _: EMPTY.changed(image=(*below, *own)))

    def new_layer(self):
        self.storage.layer_ids.add(layer_id := f"layer {next(self.numbers)}")
        return Layer(layer_id, self.rng.randint(1, 100))

    async def do_cache(self, lease, name):
        await lease.cache(name, await self.any_snapshot(lease))

    async def do_cache_memory(self, lease, name):
        image = await self.any_snapshot(lease)
        memory = await lease.add(lambda _: image.manifest.changed(changes=(self.new_layer(),)))
        await lease.cache(f"memory {name}", memory, of_image=image)

    async def do_use(self, lease, name):
        await lease.cached(self.rng.choice([name, f"memory {name}"]))

    async def do_name(self, lease, name):
        made = {"snapshot_id": (await self.any_snapshot(lease)).id} if self.rng.random() < 0.7 else {"source": name}
        recipe = "any" if name == "0" else None
        await self.names.assign(Template(name, "default", **made, recipe=recipe, build_id=self.rng.choice("012")))

    async def do_save_sandbox(self, lease, name):
        state = self.rng.choice([{"paused": True}, {"hibernated": True}, {}])
        fields = state or self.rng.choice([{}, {"memory_snapshot_id": (await self.any_snapshot(lease)).id}])
        record = record_of(int(name), (await self.any_snapshot(lease)).id, **{"paused": False} | fields)
        await RecordStore(self.database).save(record, durable=False)

    async def do_save_job(self, lease, name):
        await JobTable(self.database).save(name, "any", 0, None, "{}")

    async def do_remember(self, lease, name):
        layer = self.new_layer() if self.rng.random() < 0.5 else (await self.any_snapshot(lease)).manifest.image[0]
        await lease.remember_layer(f"layers/{name}", layer)

    async def do_compact(self, lease, name):
        if run := (await self.any_snapshot(lease)).manifest.changes:
            await self.catalog.substitute(run, self.new_layer())

    async def do_replace_guest(self, lease, name):
        await GuestStore(self.folder, self.database).replace(name, (await self.any_snapshot(lease)).manifest.image[0])

    async def do_hold(self, lease, name):
        await self.held.aclose()
        await self.any_snapshot(await self.held.enter_async_context(self.catalog.lease()))

    async def do_plain_sql(self, lease, name):
        values = {"name": name, "snapshot": (await self.any_snapshot(lease)).id}
        self.other_connection.execute(self.rng.choice(PLAIN_SQL), values)

    async def change(self):
        usual = [getattr(self, name) for name in vars(Home) if name.startswith("do_")]
        async with self.catalog.lease() as lease:
            await self.rng.choice(usual + [self.do_cache, self.do_plain_sql] * 3)(lease, self.rng.choice("01234"))

    async def check_sweep(self):
        """With no listing of storage, and a limit that is anything up to what is used."""
        before = await self.database.run(Recount)
        limit_bytes = self.rng.randint(0, before.bytes_of(before.counted))
        expected = await self.database.run(lambda db: Recount(db).keys_left_by_trim(limit_bytes))
        left_bytes = await Cache(self.database, limit_bytes).trim()
        assert set(await self.column("key FROM cached_snapshots")) == expected
        after = await self.database.run(Recount)
        assert left_bytes == max(limit_bytes - after.bytes_of(after.counted), 0)

        collector = gc.GarbageCollector(self.catalog, Cache(self.database, 1 << 30), self.storage, lambda: None)
        await collector._sweep(listing=False)
        after, leased = await self.database.run(Recount), set(await self.column("id FROM leases"))
        assert set(await self.column("id FROM snapshots")) <= after.named | after.cached | after.of_sandboxes | leased
        needed = after.sizes.keys() | set(await self.column("tools_layer_id FROM guest"))
        assert self.storage.layer_ids == needed | {each for each in leased if each.startswith("layer ")}


@pytest.fixture
async def home_of(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "STEP_SIZE", 2)
    monkeypatch.setattr(gc, "STEP_SIZE", 2)
    monkeypatch.setattr(gc, "SMALL_CATALOG", 0)
    monkeypatch.setattr(catalog, "time", SimpleNamespace(time=itertools.count().__next__))
    async with open_database(tmp_path) as database, AsyncExitStack() as stack:
        other = stack.enter_context(closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)))
        other.executescript("PRAGMA synchronous = OFF; PRAGMA foreign_keys = ON")

        async def make(seed):
            home = Home(tmp_path, database, other, random.Random(seed))
            await home.catalog.start()
            stack.push_async_callback(home.held.aclose)
            return home

        yield make


@pytest.mark.parametrize("seed", range(8))
async def test_random_changes_agree_with_a_recount(home_of, seed):
    home = await home_of(seed)
    for number in range(1, 201):
        await home.change()
        await home.database.run(lambda db: Recount(db).check())
        if number % 8 == 0:
            await home.check_sweep()


async def test_an_entry_that_a_template_needed_goes_first_once_the_template_has_gone(home_of):
    home = await home_of(0)
    async with home.catalog.lease() as lease:
        for key in ("needed", "older", "newer"):
            await lease.cache(key, await lease.add(lambda _, key=key: EMPTY.changed(image=(Layer(key, 10),))))
        built = await lease.add(lambda _: EMPTY.changed(image=(Layer("needed", 10),)))
        await home.names.assign(Template("name", "default", built.id))
    await Cache(home.database, 10).trim()
    assert sorted(await home.column("key FROM cached_snapshots")) == ["needed", "newer"]
    await home.names.delete("name")
    await Cache(home.database, 10).trim()
    assert await home.column("key FROM cached_snapshots") == ["newer"]


async def test_pruning_leaves_what_sandboxes_start_from(home_of):
    home = await home_of(0)
    async with home.catalog.lease() as lease:
        image = await lease.add(lambda _: EMPTY)
        for key in ("guest 1", "pulled", "step"):
            await lease.cache(key, image)
        await lease.cache("memory", await lease.add(lambda _: EMPTY), of_image=image)
    await home.names.assign(Template("name", "default", source="pulled"))
    await Cache(home.database, 0).prune()
    assert sorted(await home.column("key FROM cached_snapshots")) == ["guest 1", "memory", "pulled"]
