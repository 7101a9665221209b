"""All that the tests of the release import from outside the public API. When code moves, only this module follows.

Each reader returns what today's code makes of the data, under the names that the release gave the fields.
"""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock

from agentenv_host.cli.installation import TARGETS
from agentenv_host.cluster import layout, shared_templates
from agentenv_host.cluster.node import CLUSTER_ID
from agentenv_host.cluster.ownership import ReleasedSandbox
from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.cluster.store_location import use_store
from agentenv_host.plugin.errors import ConflictError
from agentenv_host.sandboxes.endings import Endings
from agentenv_host.sandboxes.records import Query, RecordStore
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state.config import load_config
from agentenv_host.state.database import open_database
from agentenv_host.state.home import stored_api_key, stored_node_id
from agentenv_host.templates.job_table import JobTable
from agentenv_host.templates.names import TemplateNames
from agentenv_host.vm.guest_files import GuestStore
from agentenv_host.vm.slots import SlotTable, unit_of
from agentenv_plugins.builder.jobs import Jobs
from agentenv_plugins.cluster import schema
from agentenv_plugins.cluster.watermark import Watermark
from agentenv_plugins.debian.build_cache import cached
from agentenv_plugins.netns.client import NetworkDaemon
from agentenv_plugins.netns.protocol import Places
from agentenv_plugins.s3 import bucket
from agentenv_plugins.s3.folder import FolderStore
from agentenv_plugins.ublk_overlaybd import layer_blobs
from agentenv_plugins.ublk_overlaybd.chunk_cache import ChunkCache
from agentenv_plugins.ublk_overlaybd.client import BlockServer
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from tests.snapshots.recount import Recount

build_once = cached


# Units.


def installed_files():
    return [str(path) for path in TARGETS.values()]


def vm_unit(sandbox_id):
    return unit_of(sandbox_id)


async def call_block_server(host):
    await BlockServer(host).call("faults")


async def call_network_daemon(host):
    await NetworkDaemon(host, Places(host.runtime)).assign(0, None)


# The database. A reader that takes keys looks each one up, as the agent does.


class Tables:
    def __init__(self, home, store, database, catalog, config):
        self._home = home
        self._database = database
        self._catalog = catalog
        self._config = config
        self._remote = RemoteSnapshots(store, None, database, home, stored_node_id(home), 1, iter)

    async def sandboxes(self, ids):
        return {record.id: record for record in await RecordStore(self._database).all()}

    async def sandbox_labels(self, filters):
        """Each filter is METADATA_KEY=VALUE."""
        records = RecordStore(self._database)
        queries = {each: Query(limit=100, metadata=dict([each.split("=")])) for each in filters}
        return {each: sorted(record.id for record in await records.search(query)) for each, query in queries.items()}

    async def endings(self, ids):
        return {ended.id: ended for ended in await Endings(self._database, self._config).page(None, 100)}

    async def slots(self, numbers):
        return {
            str(slot.number): vars(slot) | {"sandbox_id": slot.vm_id} for slot in await SlotTable(self._database).all()
        }

    async def templates(self, references):
        return {each: await TemplateNames(self._database, self._catalog).find(each) for each in references}

    async def jobs(self, ids):
        jobs = Jobs(SimpleNamespace(node_id=stored_node_id(self._home), jobs=JobTable(self._database), lease=None), 1)
        made = dict(await self._rows("SELECT id, snapshot_id FROM jobs"))
        return {each: {"report": await jobs.report(each), "snapshot_id": made[each]} for each in ids}

    async def guest(self, digests):
        guest = await GuestStore(self._home, self._database).get()
        files = {"kernel": guest.kernel.read_text(), "initramfs": guest.initramfs.read_text()}
        return {guest.digest: files | {"tools": guest.tools}}

    async def snapshots(self, ids):
        depths = dict(await self._rows("SELECT id, depth FROM snapshots"))
        async with self._catalog.lease() as lease:
            found = [await lease.get(each) for each in ids]
        return {s.id: {"manifest": s.manifest, "vmm_state": s.vmm_state, "depth": depths[s.id]} for s in found}

    async def snapshot_layers(self, ids):
        query = "SELECT layer_id, stored_bytes, remote FROM snapshot_layers WHERE snapshot_id = ? ORDER BY layer_id"
        return {each: await self._rows(query, each) for each in ids}

    async def cached_snapshots(self, keys):
        rows = await self._rows("SELECT key, image_id, used_at FROM cached_snapshots")  # before a lookup changes them
        async with self._catalog.lease() as lease:
            return {
                key: {"snapshot_id": (await lease.cached(key)).id, "image_id": image_id, "used_at": used_at}
                for key, image_id, used_at in rows
            }

    async def known_layers(self, keys):
        async with self._catalog.lease() as lease:
            return {key: await lease.known_layer(key) for key in keys}

    async def stored_objects(self, snapshot_ids):
        return {each: await self._remote.contents(each) for each in snapshot_ids}

    async def pins(self, names):
        rows = await self._rows("SELECT name, key, doomed FROM pins")
        return {name: {"key": key, "doomed": bool(doomed)} for name, key, doomed in rows}

    async def check_bookkeeping(self):
        await self._database.run(lambda db: Recount(db).check())

    async def collect_in_store(self):
        await self._remote.pins.collect()

    async def _rows(self, query, *values):
        return await self._database.run(lambda db: db.execute(query, values).fetchall())


@asynccontextmanager
async def open_tables(home, store_folder, config_file):
    """As a starting agent does, so migrations run."""
    config, store = load_config([], {"AGENTENV_CONFIG": str(config_file)}), FolderStore(store_folder)
    async with open_database(home) as database:
        await (catalog := Catalog(database)).start()
        await use_store(store.location, home, database)
        yield Tables(home, store, database, catalog, config)


# The home's other files.


def read_small_files(home):
    s3 = bucket._client((home / "s3.json").read_text())
    stored = {name: value for name, value in s3.config.items() if name != "disable_bulk_delete"}
    return {
        "api_key": stored_api_key(home),
        "node_id": stored_node_id(home),
        "cluster_id": (home / CLUSTER_ID).read_text().strip(),
        "s3.json": {"prefix": s3.prefix, "config": stored},
    }


def accepts_etcd_revision(home, cluster_id, revision):
    try:
        asyncio.run(Watermark(home / "cluster_revision").check(cluster_id, AsyncMock(return_value=revision)))
    except ConflictError:
        return False
    return True


def read_disk(home, sealed_ids, open_ids=()):
    """As after a reboot, when the runtime folder is empty."""
    layers = _layer_store(home)
    disk = Disk(layers.stack(sealed_ids), [layers.open_upper(each) for each in open_ids])
    return disk.read(0, disk.size)


def blob_address(home, layer_id):
    """Of a lazy layer."""
    return _layer_store(home).remote(layer_id).address


def _layer_store(home):
    return LayerStore(home / "layers", home.with_name(f"{home.name}-maps"), chunks=ChunkCache(home / "chunks"))


# The snapshot store.


def read_stored_snapshot(store_folder, name):
    stored = layout.StoredSnapshot.model_validate_json(FolderStore(store_folder).get(layout.manifest_key(name)))
    return dict(stored)


def read_sweeps(store_folder):
    store = FolderStore(store_folder)
    return {key: layout.Sweep.model_validate_json(store.get(key)) for key in store.keys(layout.SWEEPS)}


def take_stored_layer(store_folder, key, home, layer_id):
    layer_blobs.import_layer(
        _layer_store(home), layer_id, FolderStore(store_folder).blob(key, *layout.digest_and_size(key))
    )


# etcd.


def read_etcd(cluster_name, values):
    """Leaves out any key that today's code would not look at."""
    keys, found = schema.Keys(cluster_name), {}

    def parcel(_, text):
        package = schema.StoredParcel.model_validate_json(text)
        return {"package": package, "record": ReleasedSandbox.model_validate_json(package.parcel.record)}

    readers = {
        keys.members: lambda _, text: schema.Member.model_validate_json(text),
        keys.entries: lambda _, text: schema.Entry.model_validate_json(text),
        keys.tombstones: lambda _, text: schema.Tombstone.model_validate_json(text),
        keys.templates: lambda name, text: shared_templates.decode({name: text})[name],
        keys.parcels: parcel,
    }
    for key, text in values.items():
        if key in (keys.identity, keys.templates_changed):
            found[key] = text
        for prefix, read in readers.items():
            if key.startswith(prefix):
                found[key] = read(key.removeprefix(prefix), text)
    return found
