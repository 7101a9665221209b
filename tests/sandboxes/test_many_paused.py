"""Routine work does not grow with the paused sandboxes. Work is counted in SQLite's instructions, not timed."""

import itertools
import random
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from agentenv_host.plugin.storage import Layer
from agentenv_host.sandboxes import records
from agentenv_host.sandboxes.records import Query, Record, RecordStore
from agentenv_host.snapshots import gc
from agentenv_host.snapshots.cache import Cache
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import open_database
from tests.snapshots.test_compaction import EMPTY

SHARED = Layer("shared", 1)
COMMON = {"access_token": "", "disk_mib": 1, "end_at": 0, "defaults": {"user": "root"}, "policy": {"timeout_s": 1}}


def record_of(number, snapshot_id, **fields):
    fields = {"template": "base", "metadata": {"team": "a", "task": str(number)}, "paused": True} | fields
    size = {"cpu_count": 1, "memory_mib": 128}
    return Record(id=str(number), started_at=number // 2, snapshot_id=snapshot_id, size=size, **COMMON, **fields)


class Storage:
    def __init__(self, layer_ids):
        self.layer_ids = set(layer_ids)

    async def detached_layers(self):
        return set(self.layer_ids)

    async def delete_layers(self, layer_ids):
        self.layer_ids -= layer_ids

    async def limit_fetched(self, limit_bytes):
        self.limit_bytes = limit_bytes


@pytest.fixture
async def home_with(tmp_path, monkeypatch):
    """Each sandbox has a snapshot and a layer of its own. The first runs, and the rest are paused."""
    monkeypatch.setattr(gc, "STEP_SIZE", 20)
    monkeypatch.setattr(records, "COMMON_LABEL", 20)

    async def fill(count):
        (tmp_path / str(count)).mkdir()
        database = await stack.enter_async_context(open_database(tmp_path / str(count)))
        catalog, store = Catalog(database), RecordStore(database)
        await catalog.start()
        async with catalog.lease() as lease:
            await lease.cache("warm", await lease.add(lambda _: EMPTY.changed(changes=(SHARED, Layer("warm", 9)))))
            for number in range(count):
                own = await lease.add(lambda _, n=number: EMPTY.changed(changes=(SHARED, Layer(str(n), 1))))
                await store.save(record_of(number, own.id, paused=number > 0), durable=False)
        storage = Storage(["shared", "warm", *map(str, range(count))])
        return SimpleNamespace(database=database, catalog=catalog, store=store, storage=storage, count=count)

    async with AsyncExitStack() as stack:
        yield fill


async def instruction_counter(home):
    ticks = itertools.count()
    await home.database.run(lambda db: db.set_progress_handler(lambda: next(ticks) < 0, 1))
    return ticks


@pytest.mark.parametrize(
    "query",
    [
        Query(10),
        Query(10, after=(20, "40"), oldest_first=True),
        Query(10, paused=True, after=(20, "40")),
        Query(10, paused=False),
        Query(10, template="other"),
        Query(10, metadata={"team": "a"}),
        Query(10, paused=True, metadata={"team": "a", "task": "7"}),
    ],
)
async def test_a_page_costs_the_same(home_with, query):
    costs = []
    for home in (await home_with(60), await home_with(300)):
        ticks = await instruction_counter(home)
        await home.store.search(query)
        costs.append(next(ticks))
    assert costs[0] == costs[1] > 0


async def test_every_filter_finds_what_a_scan_would_also_after_a_change(home_with):
    home, rng = await home_with(60), random.Random(0)

    def traits():
        metadata = {key: rng.choice("xy") for key in rng.sample(["paused", "template", "a.b"], rng.randint(0, 2))}
        return {"paused": rng.random() < 0.7, "template": rng.choice("xy"), "metadata": metadata}

    everyone = [record.changed(**traits()) for record in await home.store.all()]
    await home.store.save(*everyone, durable=False)
    await home.store.delete(everyone.pop().id)
    for _ in range(200):
        wanted = {name: value for name, value in traits().items() if rng.random() < 0.6}
        query = Query(4, **wanted, oldest_first=rng.random() < 0.5)
        expected = [
            record
            for record in sorted(everyone, key=lambda r: (r.started_at, r.id), reverse=not query.oldest_first)
            if query.paused in (None, record.paused) and query.template in (None, record.template)
            if query.metadata.items() <= record.metadata.items()
        ]
        page = await home.store.search(query)
        assert page == expected[:4]
        if page:
            rest = Query(99, **wanted, oldest_first=query.oldest_first, after=(page[-1].started_at, page[-1].id))
            assert await home.store.search(rest) == expected[4:]


async def test_a_sweep_finds_all_the_garbage_in_steps_of_the_same_cost(home_with):
    async def dearest_step(home):
        doomed = {str(number) for number in range(1, 60, 20)}
        for sandbox_id in doomed:
            await home.store.delete(sandbox_id)
        kept, ticks, readings = home.storage.layer_ids - doomed - {"warm"}, await instruction_counter(home), [0]
        run = home.database.run

        async def counted(work, **options):
            result = await run(work, **options)
            readings.append(next(ticks))
            return result

        home.database.run = counted
        cache = Cache(home.database, limit_bytes=1)
        await gc.GarbageCollector(home.catalog, cache, home.storage, lambda: None).collect(emptying_cache=True)
        assert home.storage.layer_ids == kept
        return max(after - before for before, after in itertools.pairwise(readings))

    assert await dearest_step(await home_with(600)) < 1.5 * await dearest_step(await home_with(60))
