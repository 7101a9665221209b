"""Wrote `recorded/`. Only the released code can run it, so it keeps the release's module names.

    git worktree add ../release 5f9ebd5 && cp -r tests/released ../release/tests && cd ../release
    sudo scripts/bootstrap --dev && sudo .venv/bin/python -m tests.released.record

The home is written through the agent's own classes. What the tests expect is what was given to those classes. Every
field has, somewhere, a value that is not its default, and no deadline falls before the year 2100.
"""

import ast
import asyncio
import dataclasses
import hashlib
import json
import subprocess
import tempfile
import uuid
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

from agentenv_host.config import load_config
from agentenv_host.database import open_database
from agentenv_host.depot import layout
from agentenv_host.depot.depot import Depot
from agentenv_host.depot.relocation import settle_on
from agentenv_host.home import exclusive_use, stored_api_key, stored_node_id
from agentenv_host.node import ThisNode
from agentenv_host.plugin.blobs import FileBlob
from agentenv_host.plugin.density import Balloon
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.proxy import Ingress
from agentenv_host.plugin.sandboxes import Ending, Reason
from agentenv_host.plugin.supervisor import Line
from agentenv_host.plugin.vmm import VmmIdentity
from agentenv_host.sandboxes.custody import Consignment, Custody, platform_name
from agentenv_host.sandboxes.endings import Endings, Obituary
from agentenv_host.sandboxes.records import Policy, Record, RecordStore
from agentenv_host.sandboxes.slots import SlotTable
from agentenv_host.snapshots import compaction
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.snapshots.manifest import Defaults, Drive, Manifest, Memory, Platform, Size, Startup
from agentenv_host.templates import sharing
from agentenv_host.templates.guest import GuestStore
from agentenv_host.templates.jobs import Entry, Jobs, Report
from agentenv_host.templates.names import Template, TemplateNames
from agentenv_host.testing.hosts import new_host
from agentenv_plugins.cluster import schema
from agentenv_plugins.cluster.watermark import Watermark
from agentenv_plugins.oci.blobs import RegistryBlob
from agentenv_plugins.oci.session import Access, Session
from agentenv_plugins.s3.bucket import BucketStore
from agentenv_plugins.s3.folder import FolderStore
from agentenv_plugins.s3.settings import S3Settings
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from agentenv_plugins.ublk_overlaybd.storage import FuseStorage
from tests.hosts.host import REPOSITORY
from tests.released import COMMIT, RECORDED, listings
from tests.released.home import ARCHIVE, ENDINGS_KEPT_S, HERE, STORE, agent_on_a_copy, plain

BLOCK_BYTES, DISK_BYTES = 4096, 1 << 20
PAST, FUTURE = 1_700_000_000.25, 4_200_000_000.5
CLUSTER_ID, OTHER_NODE = "7d0c1c1e-5a55-4c1d-9d5e-0123456789ab", "0badcafe"
GUEST_DIGEST = "9" * 64
SIZE = Size(cpu_count=3, memory_mib=384)
DEFAULTS = Defaults(user="worker", workdir="/srv/app", environment={"GREETING": "grüß dich"})
PINNED = f"registry.invalid/team/app@sha256:{'a' * 64}"


def id_of(word):
    return word.ljust(20, "0")


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Node:
    """Writes one home, and keeps what a reader must find in it."""

    def __init__(self, name, database, config):
        self.home, self.database, self.config = HERE / name, database, config
        self.id, self.store = stored_node_id(self.home), FolderStore(STORE)
        self.layers = LayerStore(self.home / "layers", HERE / f"{name}-maps")
        self.storage = FuseStorage(new_host(self.home, None, ()))
        self.storage._store = self.layers  # as its start would, which also starts a block server
        self.catalog = Catalog(database)
        self.depot = Depot(self.store, self.storage, database, self.home, self.id)
        self.blocks = {}
        """By a layer's id, the bytes of each block that it holds."""
        self.snapshots = {}

    async def layer(self, word, numbers, below=()):
        blocks = {number: f"{word} {number}\n".encode().ljust(BLOCK_BYTES, b".") for number in numbers}
        with tempfile.TemporaryFile() as image:
            image.truncate(DISK_BYTES)
            for number, block in blocks.items():
                image.seek(number * BLOCK_BYTES)
                image.write(block)
            image.flush()
            layer = await self.storage.write_layer(str(uuid.uuid4()), image, below)
        self.blocks[layer.id] = blocks
        return layer

    def upper(self, word, below, *, written, discarded):
        """As a guest writes one."""
        upper = self.layers.create_upper(DISK_BYTES, below[-1].id)
        disk = Disk(self.layers.stack([layer.id for layer in below]), [upper])
        blocks = {written: word.encode().ljust(BLOCK_BYTES, b"!"), discarded: bytes(BLOCK_BYTES)}
        disk.write(written * BLOCK_BYTES, blocks[written])
        disk.discard(discarded * BLOCK_BYTES, BLOCK_BYTES)
        disk.flush()
        self.blocks[upper.info.uuid] = blocks
        return upper

    def disk(self, layer_ids):
        blocks = {number: block for layer_id in layer_ids for number, block in self.blocks[layer_id].items()}
        return b"".join(blocks.get(number, bytes(BLOCK_BYTES)) for number in range(DISK_BYTES // BLOCK_BYTES))

    async def snapshot(self, hold, word, manifest, vmm_state=None):
        with patch("agentenv_host.snapshots.catalog.new_id", lambda: id_of(word)):
            self.snapshots[id_of(word)] = await hold.add(lambda _: manifest, vmm_state)
        return self.snapshots[id_of(word)]

    async def rows(self, query):
        return await self.database.run(lambda db: db.execute(query).fetchall())


def manifest_of(*image, **more):
    return Manifest(layer_format="overlaybd", size=SIZE, disk_mib=1, defaults=DEFAULTS, image=image, **more)


async def write_other_node(node):
    """Its snapshot is in the store, for ours to read lazily."""
    async with node.catalog.hold() as hold:
        theirs = await node.snapshot(hold, "theirs", manifest_of(await node.layer("theirs", [7])))
        await node.depot.send(theirs, hold)
    return theirs


async def write_small_files(node):
    await node.store.start()
    await settle_on(node.store.location, node.home, node.database)
    await ThisNode.joined(SimpleNamespace(host=SimpleNamespace(home=node.home)), CLUSTER_ID)
    (watermark := Watermark(node.home / "cluster_revision")).rise(CLUSTER_ID, 1234)
    watermark.save()
    s3 = {"bucket": "snapshots", "region": "eu-north-1", "endpoint": "https://s3.invalid", "access_key_id": "name"}
    s3["secret_access_key"] = "not a secret"
    node.bucket = BucketStore(S3Settings(**s3, prefix="team/a"), node.home / "s3.json", 1)
    await node.bucket.start()
    own = {"api_key": stored_api_key(node.home), "node_id": node.id, "cluster_id": CLUSTER_ID}
    return own | {"s3.json": {"prefix": "team/a", "config": s3}}


async def write_lazy_image(node, other, hold):
    """One layer is in a registry and one in a bucket. Neither exists, so only their addresses can be read."""
    access = Access("registry.invalid", "team/app", True, "/etc/docker.json", "name", "not a secret", 7.5, 2, 7.5)
    places = (
        lambda digest, size: RegistryBlob(Session(access), digest, size),
        lambda digest, size: node.bucket.blob(layout.layer_key(digest, size), digest, size),
    )
    known, addresses = {}, {}
    for number, place in enumerate(places):
        with tempfile.TemporaryFile() as scratch:
            packed = await other.storage.export_layer(await other.layer("lazy", [number]), scratch)
            blob = FileBlob(scratch.fileno(), 0, packed.size, packed.digest)
            blob.address = place(packed.digest, packed.size).address
            layer = await node.storage.import_layer(str(uuid.uuid4()), blob)
        await hold.remember_layer(key := f"blob {blob.address.server} {blob.digest}", layer)
        known[key], addresses[layer.id] = layer, blob.address
    startup = Startup(start="serve", ready="check", online=False)
    pulled = await node.snapshot(hold, "pulled", manifest_of(*known.values(), source=PINNED, startup=startup))
    return pulled, known, addresses


async def write_home(node, other, theirs, hold):
    small_files, tables = await write_small_files(node), {}

    # The guest, and the snapshots.
    tools, root = await node.layer("tools", [0]), await node.layer("root", [0, 1, 2, 255])
    for name in ("kernel", "initramfs"):
        (HERE / name).write_text(f"stands for the {name}")
    await GuestStore(node.home, node.database).install(GUEST_DIGEST, HERE / "kernel", HERE / "initramfs", tools)
    guest = {name: (HERE / name).read_text() for name in ("kernel", "initramfs")}
    tables["guest"] = {GUEST_DIGEST: guest | {"tools": [tools]}}

    step, memory = await node.layer("step", [1, 9], [root]), await node.layer("memory", [3, 4])
    dirtied, data = await node.layer("dirtied", [4], [memory]), await node.layer("data", [5])
    data_written = await node.layer("data written", [6], [data])
    written = node.layers.seal(node.upper("sealed", [root, step], written=10, discarded=2))
    node.layers.delete_maps(written.id)
    unsealed = node.upper("open", [root, step, written], written=11, discarded=0).info.uuid

    vmm = VmmIdentity("firecracker", "1.12.1", "an imaginary processor")
    platform = Platform(vmm=vmm, balloon=Balloon(True, False), guest=GUEST_DIGEST, tools=(tools,))
    with_drives = platform.model_copy(update={"drives": (False, True), "balloon": Balloon(False, True)})
    drives = (
        Drive(mount_path="/mnt/data", read_only=False, folder="part", image=(data,), changes=(data_written,)),
        Drive(mount_path="/mnt/models", read_only=True, image=(data,)),
    )
    image = manifest_of(root, step, startup=Startup(start="run &", ready="test -e /ready"))
    warm = image.changed(memory=Memory(layers=(memory,), platform=platform), added_bytes=111)
    capture = image.changed(changes=(written,), source=PINNED, drives=drives, added_bytes=222)
    whole = capture.changed(memory=Memory(layers=(memory, dirtied), platform=with_drives))
    base, built = await node.snapshot(hold, "base", manifest_of(root)), await node.snapshot(hold, "built", image)
    warm = await node.snapshot(hold, "warm", warm, b"state of the template")
    captured = await node.snapshot(hold, "captured", whole, bytes(range(0, 256, 5)))
    disk_only = await node.snapshot(hold, "diskonly", capture)
    pulled, known, addresses = await write_lazy_image(node, other, hold)
    with patch("agentenv_host.snapshots.catalog.new_id", lambda: id_of("taken")):
        taken = node.snapshots[id_of("taken")] = await node.depot.take(theirs.id, hold)
    node.blocks[taken.manifest.image[0].id] = other.blocks[theirs.manifest.image[0].id]
    await hold.remember_layer(key := f"tar {root.id} sha256:{'b' * 64}", step)
    known[key] = step

    their_source = f"stored {theirs.id} {theirs.id}"
    cache = {
        f"memory {built.id} {SIZE.model_dump_json()} {platform.model_dump_json()}": (warm, built),
        f"template {'c' * 64}": (built, None),
        PINNED: (pulled, None),
        their_source: (taken, None),
    }
    with patch("time.time", lambda: PAST + 1):
        for key, (snapshot, of_image) in cache.items():
            await hold.cache(key, snapshot, of_image=of_image)
    tables["cached_snapshots"] = {
        key: {"snapshot_id": snapshot.id, "image_id": of_image and of_image.id, "used_at": PAST + 1}
        for key, (snapshot, of_image) in cache.items()
    }

    # Templates and jobs.
    builds = [f"{node.id}-0000-4000-8000-00000000000{number}" for number in range(6)]
    templates = [
        Template("base", "default", base.id, recipe="d" * 64),
        Template("team/built", "v2", built.id),
        Template("pulled", "latest", source=PINNED, image="registry.invalid/team/app:latest"),
        Template("saved", "default", captured.id, sandbox_id=id_of("running")),
        Template("theirs", "default", source=their_source, sandbox_id=id_of("elsewhere")),
    ]
    templates = [dataclasses.replace(t, build_id=builds[n], created_at=PAST + n) for n, t in enumerate(templates)]
    for template in templates:
        await TemplateNames(node.database, node.catalog).assign(template)
    tables["templates"] = {template.reference: template for template in templates}

    entries = [Entry(at=PAST + n, level=level, message=level) for n, level in enumerate(["debug", "info", "warn"])]
    failure = {"step": "2", "error": "it exited with 1", "entries": [Entry(at=PAST, level="error", message="no")]}
    tables["jobs"] = {}
    for report, made in (
        (Report(id=builds[1], template="team/built", created_at=PAST, status="ready", entries=entries), built),
        (Report(id=builds[5], template="team/built", created_at=PAST + 5, status="error", **failure), None),
    ):
        await Jobs(node.database, node.catalog, 1, node.id)._save(report, made)
        tables["jobs"][report.id] = {"report": report, "snapshot_id": made and made.id}

    # Sandboxes.
    def record(number, word, snapshot, on_timeout, end_at, **more):
        policy = {"timeout_s": 900, "auto_resume": True, "paused_retention_s": 3_000_000_000, "hibernate_after_s": 45}
        return Record(
            id=id_of(word),
            access_token=f"access to {word}",
            ingress=Ingress(f"traffic to {word}", "localhost:${PORT}"),
            template="team/built:v2",
            metadata={"team": "red", "task": word},
            defaults=DEFAULTS,
            size=SIZE,
            disk_mib=1,
            policy=Policy(on_timeout=on_timeout, **policy),
            egress=EgressPolicy(
                allow=("*.example.test", "192.0.2.0/24"), deny=("198.51.100.7",), internet_access=False
            ),
            started_at=PAST + number,
            end_at=end_at,
            snapshot_id=snapshot.id,
            **more,
        )

    slot = await SlotTable(node.database).claim(id_of("running"), with_drives)
    with_memory = {"paused": True, "paused_with_memory": True}
    records = [
        record(1, "running", captured, "kill", FUTURE, slot=slot.number, memory_snapshot_id=warm.id, io_error="full"),
        record(2, "paused", captured, "pause", PAST + 60, parent_id=id_of("running"), **with_memory),
        record(3, "pauseddisk", disk_only, "pause-disk", PAST + 61, paused=True),
        record(4, "hibernated", captured, "pause", FUTURE, hibernated=True),
        released := record(5, "released", captured, "pause", PAST + 62, released=True, **with_memory),
    ]
    await RecordStore(node.database).save(*records, durable=True)
    tables["sandboxes"], tables["slots"] = {each.id: each for each in records}, {str(slot.number): slot}
    tables["sandbox_labels"] = {"team=red": sorted(tables["sandboxes"]), "task=paused": [id_of("paused")]}

    tables["endings"] = {}
    for number, reason in enumerate(Reason):
        ended = Obituary(
            id=id_of(reason.replace("_", "")),
            template="saved",
            parent_id=id_of("running"),
            metadata={"team": "blue"},
            started_at=PAST,
            ended_at=PAST + 10 + number,
            ending=Ending(reason, f"it is {reason}", "a write failed" if number % 2 else None),
            console=[Line(PAST + 9, "last words")],
        )
        await Endings(node.database, node.config).add(ended, durable=True)
        tables["endings"][ended.id] = ended

    # The store. It also has an object that nobody needs, with our doomed pin on it, and another node's sweep.
    for snapshot in (built, captured, disk_only):
        await node.depot.send(snapshot, hold)
    await node.depot.pins.secure([garbage := layout.manifest_key(id_of("garbage"))], hold)
    node.store.put(garbage, [b"{}"])
    await node.database.run(lambda db: db.execute("UPDATE pins SET doomed = TRUE WHERE key = ?", (garbage,)).close())
    sweep = {f"{layout.SWEEPS}/{OTHER_NODE}-{id_of('sweep')}": layout.Sweep(keys=[layout.manifest_key(id_of("gone"))])}
    for key, value in sweep.items():
        node.store.put(key, [value.model_dump_json().encode()])

    snapshots = node.snapshots.values()
    layers = {layer.id: layer for snapshot in snapshots for layer in snapshot.manifest.layers()}
    keys = dict(await node.rows("SELECT layer_id, key FROM known_layers WHERE key GLOB 'layers/*'"))
    tables["known_layers"] = known | {key: layers[layer_id] for layer_id, key in keys.items()}
    tables["snapshots"] = {
        s.id: {"manifest": s.manifest, "vmm_state": s.vmm_state, "depth": compaction.depth(s.manifest)}
        for s in snapshots
    }
    tables["snapshot_layers"] = {s.id: sorted(map(dataclasses.astuple, s.manifest.layers())) for s in snapshots}
    stored = {built.id: built, captured.id: captured, disk_only.id: disk_only, theirs.id: taken}
    tables["stored_objects"] = {
        ours.id: [name, sorted(keys[each] for each in ours.manifest.layer_ids())] for name, ours in stored.items()
    }
    pins = await node.rows("SELECT name, key FROM pins")
    tables["pins"] = {name: {"key": key, "doomed": key == garbage} for name, key in pins}
    assert set(tables) == {name for (name,) in await node.rows("SELECT name FROM sqlite_master WHERE type = 'table'")}

    in_store = {
        s.id: {"manifest": s.manifest, "vmm_state": s.vmm_state, "layers": {i: keys[i] for i in s.manifest.layer_ids()}}
        for s in (built, captured, disk_only)
    }
    stacks = {"tools": [tools], "root": whole.disk, "memory": whole.memory_layers, "drive": drives[0].disk}
    stacks = {name: [layer.id for layer in stack] for name, stack in (stacks | {"lazy": taken.manifest.disk}).items()}
    disks = {name: {"sealed": ids, "open": [], "sha256": sha256(node.disk(ids))} for name, ids in stacks.items()}
    disks["running"] = disks["root"] | {"open": [unsealed], "sha256": sha256(node.disk([*stacks["root"], unsealed]))}
    return {
        "tables": tables,
        "small_files": small_files,
        "disks": disks,
        "blob_addresses": addresses,
        "stored_snapshots": in_store,
        "stored_layers": {key: sha256(node.disk([layer_id])) for layer_id, key in keys.items()},
        "sweeps": sweep,
        "etcd": await write_etcd(node, released, templates, platform_name(vmm)),
    }


async def write_etcd(node, released, templates, platform):
    keys, cluster = schema.Keys("farm"), AsyncMock()
    member = schema.Member(id=node.id, url="https://a.invalid:7443", platform=platform, drained=True, labels={"a": "b"})
    ending = Ending(Reason.NODE_LOST, "its node stopped answering", "a write failed")
    expected = {
        keys.members + node.id: member,
        keys.graves + id_of("lost"): schema.Grave(node=OTHER_NODE, template="saved", started_at=PAST, ending=ending),
    }
    for word, state in {"running": "running", "pauseddisk": "paused", "released": "stored", "paused": "locked"}.items():
        entry = schema.Entry(node=node.id, state=state, template=released.template, started_at=PAST)
        expected[keys.entries + id_of(word)] = entry
    values = {key: value.model_dump_json() for key, value in expected.items()}

    await Custody(cluster, node.depot, node.catalog).offer(released)
    package = schema.Package(parcel=cluster.offer.call_args.args[1])
    values[keys.parcels + released.id] = package.model_dump_json()
    consignment = Consignment(record=released, stored_as=released.snapshot_id)
    expected[keys.parcels + released.id] = {"package": package, "record": consignment}

    shared = await sharing.encode({each.reference: each for each in templates if not each.recipe}, node.depot)
    values |= {keys.templates + name: text for name, text in shared.items()}
    expected |= {keys.templates + name: template for name, template in sharing.decode(shared).items()}

    bare = {keys.identity: CLUSTER_ID, keys.templates_changed: ""}
    (HERE / "etcd.json").write_text(json.dumps(values | bare, indent=1))
    return expected | bare


async def write_both_nodes():
    (HERE / "config.toml").write_text(f"sandboxes.endings_kept_s = {ENDINGS_KEPT_S}")
    config = load_config([], {"AGENTENV_CONFIG": str(HERE / "config.toml")})
    STORE.mkdir()
    with exclusive_use(HERE / "home"), exclusive_use(HERE / "other"):
        (HERE / "other/node_id").write_text(OTHER_NODE)
        async with open_database(HERE / "home") as ours, open_database(HERE / "other") as others:
            node, other = Node("home", ours, config), Node("other", others, config)
            for part in (node.store, node.catalog, other.catalog):
                await part.start()
            theirs = await write_other_node(other)
            async with node.catalog.hold() as hold:
                return await write_home(node, other, theirs, hold)


def replies(host, expected):
    """What the released agent says of the home."""
    tables = expected["tables"]
    paths = [
        *("/v2/sandboxes", "/v2/sandboxes?state=paused&metadata=team%3Dred", "/v2/templates", "/snapshots"),
        *(f"/sandboxes/{each}" for each, record in tables["sandboxes"].items() if record.slot is None),
        *(f"/sandboxes/{each}/ending" for each in tables["endings"]),
        f"/sandboxes/{id_of('guestcrash')}/console",
        *("/snapshots/saved", "/snapshots/theirs", "/templates/team/built/builds"),
        *(f"/templates/team/built/builds/{each}/status" for each in tables["jobs"]),
    ]

    def from_the_home(fields):
        return {name: value for name, value in fields.items() if name != "envdVersion"}

    return {path: host.api("GET", path).raise_for_status().json(object_hook=from_the_home) for path in paths}


def public_names(package):
    """Those that each module defines, and not those that it imports."""
    for path in sorted((REPOSITORY / "agentenv_host" / package).glob("*.py")):
        for node in ast.parse(path.read_text()).body:
            match node:
                case ast.Assign(value=ast.Call(ast.Name("TypeVar"))):
                    continue
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    pass
                case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    pass
                case _:
                    continue
            if not name.startswith("_"):
                yield f"agentenv_host.{package}.{path.stem}".removesuffix(".__init__") + f":{name}"


def save(name, content, depth=1):
    """The entries at `depth` have a line each."""

    def text(value, level):
        if level == depth or not isinstance(value, dict):
            return json.dumps(value)
        lines = [f"{' ' * (level + 1)}{json.dumps(key)}: {text(item, level + 1)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{' ' * level}}}"

    (RECORDED / f"{name}.json").write_text(text(plain(content), 0) + "\n")


def main():
    unchanged = ["git", "diff", "--quiet", COMMIT, "--", "agentenv_host", "plugins", "native", "examples", "*.toml"]
    assert subprocess.run(unchanged, cwd=REPOSITORY).returncode == 0, "this is not the released code"
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        expected = asyncio.run(write_both_nodes())
        tar = ["tar", "-czf", ARCHIVE, "--sort=name", "--numeric-owner", f"--mtime=@{PAST:.0f}"]
        subprocess.run([*tar, "home", "store", "etcd.json"], check=True)
    save("home", expected, depth=3)
    with tempfile.TemporaryDirectory() as folder, agent_on_a_copy(Path(folder)) as host:
        save("replies", replies(host, expected))
        save("routes", listings.routes(host))
        save("metrics", listings.metrics(host))
    save("commands", listings.commands())
    save("settings", listings.settings())
    save("entry_points", listings.entry_points())
    save("example", listings.example_digests())
    for package in ("plugin", "testing"):
        save(f"{package}_api", listings.python_api(public_names(package)))


if __name__ == "__main__":
    main()
