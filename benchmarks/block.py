"""fio on a sandbox's disk, beside the best-known server of the same kind, and at two depths of stack."""

import json
import os
import re
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click

from benchmarks.rows import Row

UBLKSRV = "AGENTENV_BENCH_UBLK_SERVER"
"""The path of a static build of ublksrv's `ublk`, with `ublk.loop` beside it."""
SHALLOW, DEEP = 1, 128
DEEP_TARGET = 0.9


@dataclass(frozen=True)
class Workload:
    name: str
    fio_options: tuple[str, ...]
    unit: str
    fuse_target: float


WORKLOADS = [
    Workload(f"{name}, depth {depth}", (f"--rw={pattern}", f"--bs={size}", f"--iodepth={depth}"), unit, fuse_target)
    for name, pattern, size, unit, fuse_target in (
        ("4 KiB random read", "randread", "4k", "IOPS", 1.5),
        ("4 KiB random write", "randwrite", "4k", "IOPS", 1.5),
        ("1 MiB read", "read", "1M", "MiB/s", 1.0),
        ("1 MiB write", "write", "1M", "MiB/s", 1.0),
    )
    for depth in (1, 32)
]


def carry_into_lab(host, files, folder):
    """By way of the one port that the lab can reach."""
    (listener,) = host.listen_as_registry()
    listener.settimeout(10 * host.scale)
    with listener, ThreadPoolExecutor(1) as background:
        unpacking = background.submit(host.sh, 'tar -xC "$1" <"/dev/tcp/${2/://}"', folder, host.registry)
        with listener.accept()[0] as connection:
            with connection.makefile("wb") as stream, tarfile.open(fileobj=stream, mode="w|", dereference=True) as tar:
                for file in files:
                    tar.add(file, file.name)
            unpacking.result()


def programs(host, folder):
    """How the host runs fio and ublksrv. The lab has neither, and borrows this machine's."""
    fio, ublksrv = shutil.which("fio"), os.environ.get(UBLKSRV) if host.production else None
    if not host.emulated_twice:
        return {"fio": [fio], "ublksrv": ublksrv}
    files = [fio, *re.findall(r"/\S+", subprocess.check_output(["ldd", fio], text=True))]
    carry_into_lab(host, map(Path, files + ([ublksrv, f"{ublksrv}.loop"] if ublksrv else [])), folder)
    return {
        "fio": [f"{folder}/ld-linux-x86-64.so.2", "--library-path", str(folder), f"{folder}/fio"],
        "ublksrv": ublksrv and str(folder / Path(ublksrv).name),
    }


def medians(host):
    """Requests a second, by workload and then by disk."""
    folder = host.home / "block"
    host.run("mkdir", folder)
    plan = {
        "folder": str(folder),
        "production": host.production,
        "disk_bytes": (64 if host.emulated_twice else 256) << 20,
        "rounds": 9,  # many and short, since a shared machine's speed wanders
        "run_ms": 400,
        "depths": [SHALLOW, DEEP],
        "workloads": {workload.name: workload.fio_options for workload in WORKLOADS},
        **programs(host, folder),
    }
    script = Path(__file__).with_name("block_on_host.py").read_text()
    samples = json.loads(host.run("python3", "-P", "-c", script, json.dumps(plan)))
    host.run("rm", "-r", folder)
    return {workload: {disk: median(rates) for disk, rates in disks.items()} for workload, disks in samples.items()}


def rows(workload, rates):
    def row(what, ours, baseline, target):
        return Row(f"block: {workload.name}, {what}", ours, baseline, target, workload.unit, higher_is_better=True)

    if "loop" in rates:
        yield row("ublk and a loop device", rates["ours"], rates["loop"], None)
    else:
        best = max(rates["threads"], rates["io_uring"])
        yield row("FUSE and qemu-storage-daemon", rates["ours"], best, workload.fuse_target)
    if "ublksrv" in rates:
        yield row("ublk and ublksrv", rates["ours"], rates["ublksrv"], 1.0)
    if deep := rates.get(f"{DEEP} deep"):
        yield row(f"{DEEP} layers and {SHALLOW}", deep, rates[f"{SHALLOW} deep"], DEEP_TARGET)


def measure(host):
    if host.production and not os.environ.get(UBLKSRV):
        click.echo(f"The rows beside ublksrv are left out: {UBLKSRV} does not give the path of its `ublk`.")
    rates = medians(host)
    return [row for workload in WORKLOADS for row in rows(workload, rates[workload.name])]
