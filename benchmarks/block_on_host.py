"""Runs on a host: fio against our disks and their peers. Prints every sample, as JSON.

Our disks come from the configured storage provider, as a sandbox's do. Its block server has a home of its own,
where no agent collects the layers.
"""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

from agentenv_host.agent.providers import Survey
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.runtime import mount_runtime, unmount_runtime_if_unused
from agentenv_host.state.config import load_config

PLAN = SimpleNamespace(**json.loads(sys.argv[1]))
FOLDER = Path(PLAN.folder)
FLAT = FOLDER / "flat"
PIECE_BYTES = 64 << 10  # a cluster of qcow2
DEPTH = 16


def run(*argv):
    return subprocess.run([str(word) for word in argv], stdout=subprocess.PIPE, text=True, check=True).stdout


def shares(count):
    """The offsets of FLAT's pieces, dealt at random to that many layers."""
    offsets = list(range(0, PLAN.disk_bytes, PIECE_BYTES))
    random.Random(0).shuffle(offsets)
    return [sorted(offsets[layer::count]) for layer in range(count)]


@contextmanager
def sparse_image(offsets):
    with FLAT.open("rb") as flat, tempfile.NamedTemporaryFile(dir=FOLDER) as image:
        image.truncate(PLAN.disk_bytes)
        for offset in offsets:
            flat.seek(offset)
            image.seek(offset)
            image.write(flat.read(PIECE_BYTES))
        image.flush()
        yield image


async def our_disk(undo, storage, slot, depth):
    layers = ()
    for offsets in shares(depth):
        with sparse_image(offsets) as image:
            layers += (await storage.write_layer(str(uuid.uuid4()), image, layers),)
    undo.push_async_callback(storage.release, slot)
    return await storage.attach_disk(slot, 0, layers)


def qcow2_chain():
    below = []
    for number, offsets in enumerate(shares(DEPTH)):
        layer = FOLDER / f"{number}.qcow2"
        with sparse_image(offsets) as image:
            run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", image.name, layer)
        if below:
            run("qemu-img", "rebase", "-u", "-b", below[-1], "-F", "qcow2", layer)
        below.append(layer)
    return below


@contextmanager
def storage_daemon(chain, aio):
    """Like ours, its disk is an empty layer over the others, all read through the page cache."""
    top, export, pid_file = (FOLDER / f"{aio}.{suffix}" for suffix in ("qcow2", "export", "pid"))
    run("qemu-img", "create", "-f", "qcow2", "-b", chain[-1], "-F", "qcow2", top)
    export.touch()
    node = None
    for layer in (*chain, top):
        node = {"driver": "qcow2", "file": {"driver": "file", "filename": str(layer), "aio": aio}, "backing": node}
    options = ["--blockdev", json.dumps(node | {"node-name": "disk"}), "--pidfile", pid_file]
    options += ["--export", f"type=fuse,id=disk,node-name=disk,mountpoint={export},writable=on"]
    with subprocess.Popen(["qemu-storage-daemon", *options]) as daemon:
        try:
            while not pid_file.exists():
                assert daemon.poll() is None
                time.sleep(0.05)
            yield export
        finally:
            daemon.terminate()


@contextmanager
def loop_device():
    device = run("losetup", "--find", "--show", shutil.copy(FLAT, FOLDER / "loop")).strip()
    try:
        yield Path(device)
    finally:
        run("losetup", "--detach", device)


@contextmanager
def ublksrv():
    """Like ours, it uses the page cache and takes requests of 1 MiB."""
    options = ["--buffered_io", "--max_io_buf_bytes", 1 << 20, "-f", shutil.copy(FLAT, FOLDER / "ublksrv")]
    number = int(run(PLAN.ublksrv, "add", "-t", "loop", *options).removeprefix("dev id ").partition(":")[0])
    try:
        yield Path(f"/dev/ublkb{number}")
    finally:
        run(PLAN.ublksrv, "del", "-n", number)


def peers(undo):
    if not PLAN.production:
        chain = qcow2_chain()
        return {aio: undo.enter_context(storage_daemon(chain, aio)) for aio in ("threads", "io_uring")}
    upstream = {"ublksrv": undo.enter_context(ublksrv())} if PLAN.ublksrv else {}
    return {**upstream, "loop": undo.enter_context(loop_device())}


def settle():
    """Every file behind a disk is then clean, and in the page cache."""
    files = [*FOLDER.glob("*.qcow2"), *FOLDER.glob("loop"), *FOLDER.glob("ublksrv"), *FOLDER.glob("home/layers/*")]
    run("sync", *files)
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)


def fio(options, jobs):
    """Runs the jobs one after another, and gives the requests a second of each."""
    argv = [*PLAN.fio, "--output-format=json", "--thread", "--ioengine=libaio", "--direct=1", "--gtod_reduce=1"]
    argv += ["--norandommap", "--invalidate=0", "--allow_file_create=0", f"--size={PLAN.disk_bytes}", *options]
    for job in jobs:
        argv += ["--name=job", "--stonewall", *job]
    return [job["read"]["iops"] + job["write"]["iops"] for job in json.loads(run(*argv))["jobs"]]


def compare(samples, workloads, disks):
    for turn in range(PLAN.rounds):
        names = list(disks)[:: -1 if turn % 2 else 1]
        runs = [(workload, name) for workload in workloads for name in names]
        settle()
        jobs = [[*PLAN.workloads[workload], f"--filename={disks[name]}"] for workload, name in runs]
        rates = fio(["--time_based", f"--runtime={PLAN.run_ms}ms"], jobs)
        for (workload, name), rate in zip(runs, rates, strict=True):
            samples[workload][name].append(rate)


async def start_storage(undo):
    home, plugins = FOLDER / "home", PluginManager()
    home.mkdir()
    mount_runtime(home)
    undo.callback(unmount_runtime_if_unused, home)
    config = load_config(plugins.settings(), os.environ | {"AGENTENV_HOME": str(home)})
    survey = Survey(config, plugins)
    storage = survey.storage.pick()
    for provider in (survey.supervisor.pick(), storage):
        await provider.start()
        undo.push_async_callback(provider.stop)
    return storage


async def measure():
    FLAT.write_bytes(os.urandom(PLAN.disk_bytes))
    samples = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as undo:
        storage = await start_storage(undo)
        disks = {"ours": await our_disk(undo, storage, 0, DEPTH), **peers(undo)}
        depths = {f"{depth} deep": await our_disk(undo, storage, depth, depth) for depth in PLAN.depths}
        for disk in (disks | depths).values():
            run("cmp", FLAT, disk)
        compare(samples, [name for name in PLAN.workloads if "read" in name], disks)
        compare(samples, [name for name in PLAN.workloads if "random read" in name], depths)
        # From here every block has its place in the top layer, so no write copies or allocates.
        fio(["--rw=write", "--bs=1M"], [[f"--filename={disk}"] for disk in disks.values()])
        compare(samples, [name for name in PLAN.workloads if "write" in name], disks)
    return samples


print(json.dumps(asyncio.run(measure())))
