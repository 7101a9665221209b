"""The first pull of an ordinary image, beside `skopeo copy` and then `umoci unpack` from the same registry."""

import gzip
import random
import re
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import zstandard

from benchmarks.block import carry_into_lab
from benchmarks.rows import Row, timed
from tests.hosts.host import DOCKER_CONFIG
from tests.images import stock
from tests.images.oci import OCI, Image, Layer, digest_of
from tests.images.registry import running_registry
from tests.images.tars import directory, member, tar

LAYERS, FILES_IN_A_FOLDER, ROUNDS = 5, 12, 3
PEERS = "skopeo", "umoci"


def image_of(content_bytes, file_count):
    """Its files are slices of Debian, so they compress as real ones do. Most are small, and a few are large."""
    debian, rng = zstandard.decompress(stock.debian().layers[0].blob), random.Random(0)
    weights = [rng.lognormvariate(0, 2) for _ in range(file_count)]
    bytes_per_weight = content_bytes / sum(weights)
    sizes = [round(weight * bytes_per_weight) for weight in weights]
    slices = [(rng.randrange(len(debian) - size), size) for size in sizes]

    def layer(number):
        members = []
        for index, (start, size) in enumerate(slices[number::LAYERS]):
            folder = f"opt/packages{number}/package{index // FILES_IN_A_FOLDER}"
            members += [directory(folder)] if index % FILES_IN_A_FOLDER == 0 else []
            members.append(member(f"{folder}/module{index}.py", debian[start : start + size]))
        plain = tar(*members)
        return Layer(gzip.compress(plain, 4, mtime=0), f"{OCI}.layer.v1.tar+gzip", digest_of(plain))

    with ThreadPoolExecutor(2) as threads:
        return Image(tuple(threads.map(layer, range(LAYERS))))


def peers(host, folder):
    """How the host runs them. The lab has neither, and borrows this machine's."""
    paths = [shutil.which(name) for name in PEERS]
    if not host.emulated_twice:
        return [[path] for path in paths]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *paths], text=True))
    carry_into_lab(host, map(Path, {*paths, *libraries}), folder)
    return [[f"{folder}/ld-linux-x86-64.so.2", "--library-path", str(folder), f"{folder}/{name}"] for name in PEERS]


def compare(host, mib, file_count):
    image, folder, ours, theirs = image_of(mib << 20, file_count), host.home / "peers", [], []
    host.run("mkdir", folder)
    skopeo, umoci = map(shlex.join, peers(host, folder))
    copy_and_unpack = f"""
        {skopeo} --insecure-policy copy --quiet --src-tls-verify=false --authfile "$1" "docker://$2" "oci:$3/layout:1"
        {umoci} unpack --image "$3/layout:1" "$3/bundle"
    """
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as storage,
        running_registry(Path(storage)) as bare_registry,
        bare_registry.serving(host) as registry,
    ):
        name = registry.publish("pulled:1", image)
        for _ in range(ROUNDS):
            registry.passed.clear()
            host.run("sync")
            ours.append(timed(lambda: host.agentenv("template", "pull", name))[0])
            host.clear()
            host.wait_for_collection()
            host.run("sync")
            theirs.append(timed(lambda: host.sh(copy_and_unpack, host.home / DOCKER_CONFIG, name, folder))[0])
            host.run("rm", "-r", folder / "layout", folder / "bundle")
            assert {registry.downloads_of(digest_of(each.blob)) for each in image.layers} == {2}, "one had a cache"
    host.run("rm", "-r", folder)
    return median(ours), median(theirs)


def measure(host):
    mib, file_count, note = (32, 2000, ", cut down for the lab") if host.emulated_twice else (1024, 60_000, "")
    name = f"pull of {mib} MiB in {file_count} files{note}, against skopeo and umoci"
    return [Row(name, *compare(host, mib, file_count), 0.8)]
