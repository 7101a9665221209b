"""Layers as they travel: upstream's, ours, and damaged ones."""

import hashlib
import json
import os
import random
import struct
import subprocess
import tarfile
import uuid
from pathlib import Path

import pytest
import zstandard

from agentenv_host.plugin.errors import InvalidError
from agentenv_plugins.ublk_overlaybd import layer_blobs, layer_files
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from tests.hosts.host import AGENTENV
from tests.images.tars import member, tar
from tests.plugins.ublk_overlaybd import spec_reader

BLOCK = 4096
SIZE = 64 * BLOCK


def agentenv_layer(*arguments):
    return subprocess.run([AGENTENV, "layer", *arguments], capture_output=True, text=True)


def test_a_layer_from_upstreams_tools(tmp_path):
    """baselayers/ext4_64.tar.gz of containerd/overlaybd at 063821fc8, an empty filesystem of 64 GiB."""
    if not (archive := os.environ.get("AGENTENV_TEST_UPSTREAM_LAYER")):
        pytest.skip("AGENTENV_TEST_UPSTREAM_LAYER is not set")
    assert hashlib.sha256(Path(archive).read_bytes()).hexdigest().startswith("08f7cf8ab96f34b9f537362677ed218f")
    with tarfile.open(archive) as opened:
        (layer := tmp_path / "layer").write_bytes(opened.extractfile(opened.next()).read())

    facts = json.loads(agentenv_layer("inspect", "--json", layer).stdout)
    expected = {
        "disk_bytes": 64 << 30,
        "compression": "lz4",
        "block_bytes": 4096,
        "checksums": True,
        "lsmt_bytes": 541_937_664,
        "lsmt_sha256": "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7",
        "entries": 8448,
        "padding_entries": 125,
        "zeroed_entries": 8209,
    }
    assert {name: facts[name] for name in expected} == expected

    raw = tmp_path / "raw"
    assert agentenv_layer("export", layer, "-o", raw).returncode == 0
    with raw.open("rb") as disk:
        start = disk.read(1 << 20)
    assert hashlib.sha256(start).hexdigest() == "7afc8295bdfac4e6189e2a10850384e91391d02e0e6d4931e1f7f09f9d54420b"
    assert uuid.UUID(bytes=start[1128:1144]) == uuid.UUID("3d8b79fe-5d5f-40ce-a25b-45f392bdf32b")
    assert (raw.stat().st_size, raw.stat().st_blocks * 512 < 64 << 20) == (64 << 30, True)


@pytest.fixture
def stack(tmp_path):
    """Two packed layers, and the disk that they make."""
    store, rng, model = LayerStore(tmp_path / "layers", tmp_path / "live"), random.Random(1), bytearray(SIZE)
    ids, files = [], []
    with (tmp_path / "empty").open("w+b") as empty:
        empty.truncate(SIZE)
        ids.append(store.write_difference(str(uuid.uuid4()), empty, []).id)
    for _ in range(2):
        disk = Disk(store.stack(ids), [store.create_upper(SIZE, ids[-1])])
        for turn in range(12):
            offset, data = rng.randrange(60) * BLOCK, rng.randbytes(BLOCK // 4) * 12 if turn % 3 else bytes(2 * BLOCK)
            disk.write(offset, data) if any(data) else disk.discard(offset, len(data))
            model[offset : offset + len(data)] = data
        ids.append(store.seal(disk.uppers[0]).id)
        files.append(tmp_path / ids[-1])
        with files[-1].open("w+b") as packed:
            layer_blobs.export_layer(store, ids[-1], packed)
    return files, model


def test_a_reader_written_from_the_spec_decodes_what_we_pack(stack):
    files, model = stack
    assert spec_reader.read_stack(files) == model


def zstd_zfile(original, *, checksums, block_bytes=1 << 15):
    """As an old release wrote it, with no digests."""
    blocks = [zstandard.compress(original[at : at + block_bytes]) for at in range(0, len(original), block_bytes)]
    blocks = [block + struct.pack("<I", spec_reader.crc32c(block, 100007)) * checksums for block in blocks]
    data, table = b"".join(blocks), b"".join(struct.pack("<I", len(block)) for block in blocks)

    def end(flags):
        fields = 96, flags, 512 + len(data), len(blocks), len(original), block_bytes, 2, checksums
        return (spec_reader.ZFILE_MAGIC + struct.pack("<I4xQQQQ8xIB11x?", *fields)).ljust(512, b"\0")

    return end(0b011) + data + table + end(0b110)


WRAPPINGS = {
    "ours": lambda packed: packed,
    "plain": spec_reader.unpack,
    "plain in a tar": lambda packed: tar(member("overlaybd.commit", spec_reader.unpack(packed))),
    "zstd": lambda packed: zstd_zfile(spec_reader.unpack(packed), checksums=True),
    "zstd without checksums": lambda packed: zstd_zfile(spec_reader.unpack(packed), checksums=False),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_every_wrapping_exports_the_same_disk(stack, tmp_path, wrapping):
    files, model = stack
    for path in files:
        path.write_bytes(WRAPPINGS[wrapping](path.read_bytes()))
    assert agentenv_layer("export", *files, "-o", tmp_path / "raw").returncode == 0
    assert (tmp_path / "raw").read_bytes() == model


def test_a_failed_export_leaves_the_output_as_it_was(stack, tmp_path):
    (lower, upper), _ = stack
    content = upper.read_bytes()
    upper.write_bytes(content[:5000] + bytes(10) + content[5010:])
    (output := tmp_path / "out/raw").parent.mkdir()
    output.write_text("precious")
    assert "a block fails its checksum" in agentenv_layer("export", lower, upper, "-o", output).stderr
    assert [path.read_text() for path in output.parent.iterdir()] == ["precious"]
    assert "is one of the layers" in agentenv_layer("export", lower, "-o", lower).stderr


def mutated(content, rng):
    """Mostly near the ends, where the structure is."""
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        reach = rng.choice([160, 700, 2200, 4400, 8400, len(content)])
        at = rng.choice([reach - 1 - rng.randrange(min(reach, 700)), len(content) - reach + rng.randrange(160)])
        at = min(max(at, 0), len(content) - 1)
        number = rng.choice([0, 1, 1 << 31, (1 << 32) - 1, 1 << 50, (1 << 64) - 1, rng.getrandbits(20)])
        piece = rng.choice([rng.randbytes(1), rng.randbytes(1), number.to_bytes(8, "little"), b"7" * 11])
        content[at : at + len(piece)] = piece
    return content[: rng.randrange(len(content))] if rng.random() < 0.1 else content


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_damaged_layer_is_refused_or_read_within_its_bounds(stack, tmp_path, request, wrapping):
    """With all of our checksums, one that is not refused must also be read right."""
    (path, _), _ = stack
    whole, rng, refused = WRAPPINGS[wrapping](path.read_bytes()), random.Random(wrapping), 0
    digest = layer_files.describe(path)["lsmt_sha256"]
    for _ in range(rounds := 20_000 if request.config.getoption("full") else 300):
        path.write_bytes(mutated(whole, rng))
        try:
            assert layer_files.describe(path)["lsmt_sha256"] == digest or wrapping != "ours"
            layer_files.flatten([path], tmp_path / "raw")
        except InvalidError:
            refused += 1
        else:
            assert (tmp_path / "raw").stat().st_blocks * 512 <= 2 * SIZE
    assert rounds / 10 < refused < rounds
