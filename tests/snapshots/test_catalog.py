"""A layer is collectable when nothing refers to it, and never before."""

import pytest

from agentenv_host.plugin.storage import Layer
from agentenv_host.plugin.templates import Template
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.database import open_database
from agentenv_host.templates.names import TemplateNames
from tests.snapshots.test_compaction import EMPTY

A, B, C, MERGED = (Layer(name, 1) for name in ("a", "b", "c", "merged"))


@pytest.fixture
async def parts(tmp_path):
    async with open_database(tmp_path) as database:
        catalog = Catalog(database)
        await catalog.start()
        yield catalog, TemplateNames(database, catalog)


async def collectable(catalog, *more):
    await catalog.drop_unreferenced()
    return await catalog.unreferenced({"a", "b", "c", *more})


async def publish(catalog, names, name, *layers):
    async with catalog.lease() as lease:
        snapshot = await lease.add(lambda _: EMPTY.changed(changes=layers))
        await names.assign(Template(name, "default", snapshot.id, sandbox_id="any"))
    return snapshot.id


async def test_a_parents_layers_live_as_long_as_its_child(parts):
    catalog, names = parts
    await publish(catalog, names, "parent", A)
    await publish(catalog, names, "child", A, B)
    await names.delete("parent")
    assert await collectable(catalog) == {"c"}
    await names.delete("child")
    assert await collectable(catalog) == {"a", "b", "c"}


async def test_work_in_flight_is_safe_until_its_hold_ends(parts):
    catalog, _ = parts
    async with catalog.lease() as lease:
        being_written = await lease.new_layer_id()
        await lease.add(lambda _: EMPTY.changed(changes=(A,)))
        assert await collectable(catalog, being_written) == {"b", "c"}
    assert await collectable(catalog, being_written) == {"a", "b", "c", being_written}


async def test_compaction_frees_layers_only_after_their_readers_and_other_users(parts):
    catalog, names = parts
    await publish(catalog, names, "older", A)
    newer = await publish(catalog, names, "newer", A, B, C)
    async with catalog.lease() as restoring:
        await restoring.get(newer)
        await catalog.substitute((A, B), MERGED)
        assert await collectable(catalog, "merged") == set()
    assert (await catalog.peek(newer)).changes == (MERGED, C)
    assert await collectable(catalog, "merged") == {"b"}
