import errno
import os
import random
import struct
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentenv_host.plugin.errors import HostError
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore

BLOCK = 4096
SIZE = 256 * BLOCK


@pytest.fixture
def store(tmp_path):
    return LayerStore(tmp_path / "layers", tmp_path / "live")


def layer_of(store, content, parents=()):
    path = store.path(str(uuid.uuid4())).with_suffix(".raw")
    path.write_bytes(content)
    with path.open("rb") as image:
        return store.write_difference(str(uuid.uuid4()), image, parents)


def strip_checksums(path):
    """Makes a small layer what the first release would have written."""
    whole = path.read_bytes()
    header, trailer = (block[:390].ljust(BLOCK, b"\0") for block in (whole[:BLOCK], whole[-BLOCK:]))
    path.write_bytes(header + whole[BLOCK : -2 * BLOCK] + trailer)


@pytest.fixture
def base(store):
    return layer_of(store, b"b" * SIZE).id


@pytest.fixture
def disk(store, base):
    return Disk(store.stack([base]), [store.create_upper(SIZE, base)])


def test_a_layer_that_is_smaller_than_those_below_it_can_be_merged_with_them(store, base):
    smaller = layer_of(store, b"s" * BLOCK + bytes(BLOCK)).id
    merged = Disk(store.stack([store.write_merged(str(uuid.uuid4()), [base, smaller]).id]))
    assert merged.read(0, merged.size) == b"s" * BLOCK + b"b" * BLOCK


def test_overwriting_and_discarding_never_grow_an_upper_layer(store, disk):
    for turn in range(8):
        disk.write(0, bytes([turn]) * SIZE)
        disk.discard(turn * BLOCK, SIZE // 2)
    path = store.path(disk.uppers[0].info.uuid)
    assert path.stat().st_size == BLOCK + SIZE
    assert path.stat().st_blocks * 512 <= SIZE // 2 + 4 * BLOCK  # discarded space went back to the host


def test_sealing_adds_an_index_and_moves_no_data(store, disk):
    disk.write(9 * BLOCK, b"w" * 3 * BLOCK)
    path = store.path(disk.uppers[0].info.uuid)
    inode, data = path.stat().st_ino, path.read_bytes()[BLOCK:]
    store.switch(disk, lambda uppers: None)
    assert not store.is_sealed(path.stem)

    layer = store.seal(disk.uppers[0])
    sealed = path.read_bytes()
    assert (layer.id, layer.stored_bytes) == (path.stem, 7 * BLOCK)  # header, data, index, checksums, trailer
    assert (path.stat().st_ino, sealed[BLOCK : 4 * BLOCK]) == (inode, data)
    assert store.is_sealed(path.stem)
    assert store.seal(disk.uppers[0]) == layer
    assert path.read_bytes() == sealed


def test_a_disk_that_was_not_written_gets_no_new_layer(store, disk):
    store.switch(disk, lambda uppers: None)
    assert len(disk.uppers) == 1


def test_a_difference_drops_equal_blocks_and_stores_no_zeros(store, base):
    content = b"n" * BLOCK + bytes(100 * BLOCK) + b"b" * 155 * BLOCK
    layer = layer_of(store, content, [base])
    assert layer.stored_bytes == 5 * BLOCK
    assert Disk(store.stack([base, layer.id])).read(0, SIZE) == content


def test_a_layer_that_would_eat_the_reserve_fails_and_leaves_nothing(tmp_path):
    store = LayerStore(tmp_path / "layers", tmp_path / "live", reserve_bytes=1 << 60)
    with pytest.raises(OSError, match="No space"):
        layer_of(store, b"x" * SIZE)
    assert store.ids() == set()


def test_requests_outside_the_disk_and_writes_to_a_read_only_one_fail(store, base, disk):
    for request in (lambda: disk.read(SIZE - 1, 2), lambda: disk.write(SIZE, b"x"), lambda: disk.discard(2**64 - 1, 2)):
        with pytest.raises(OSError, match="Invalid argument"):
            request()
    with pytest.raises(OSError, match="Read-only"):
        Disk(store.stack([base])).write(0, b"x")


def test_a_layer_cut_short_under_its_reader_is_an_error_not_zeros(store, base, disk):
    os.truncate(store.path(base), SIZE // 2)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        disk.read(SIZE - BLOCK, BLOCK)


def test_threads_that_write_parts_of_one_block_keep_each_others_bytes(store, disk):
    def write_own_sectors(number):
        for block in range(SIZE // BLOCK):
            disk.write(block * BLOCK + number * 512, bytes([number]) * 512)
            if number == 0 and block % 64 == 0:
                store.switch(disk, lambda uppers: None)
            if number == 1 and block % 64 == 0:
                disk.flush()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_own_sectors, range(8)))
    assert disk.read(0, SIZE) == b"".join(bytes([number]) * 512 for number in range(8)) * (SIZE // BLOCK)


INDEX, TRAILER = BLOCK + SIZE, 2 * BLOCK + SIZE


@pytest.mark.parametrize(
    ("offset", "patch", "words"),
    [
        (0, b"JUNK", "no LSMT header"),
        (TRAILER, b"JUNK", "no LSMT trailer"),
        (TRAILER + 28, b"\2", "wrong flags"),
        (TRAILER + 32, struct.pack("<Q", 1 << 62), "outside the file"),
        (TRAILER + 40, struct.pack("<Q", 1 << 62), "outside the file"),
        (TRAILER + 48, struct.pack("<Q", BLOCK), "out of order or range"),
        (TRAILER + 132, b"\2", "newer than this program"),
        (INDEX + 8, struct.pack("<Q", 9), "out of order or range"),
        (INDEX + 8, struct.pack("<Q", 0), "out of order or range"),
        (INDEX + 8, struct.pack("<Q", (1 << 55) - 1), "out of order or range"),
    ],
)
def test_a_malformed_layer_is_refused_even_without_checksums(store, base, offset, patch, words):
    strip_checksums(store.path(base))
    with store.path(base).open("r+b") as file:
        file.seek(offset)
        file.write(patch)
    with pytest.raises(HostError, match=words):
        store.stack([base])


def test_a_random_index_is_refused_or_read_within_bounds(store, base):
    rng, outcomes = random.Random(1), set()
    strip_checksums(store.path(base))
    with store.path(base).open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), struct.pack("<Q", 3), TRAILER + 40)
        for _ in range(500):
            fields = [
                (rng.randrange(2100), rng.randrange(600), rng.randrange(2100), rng.randrange(2)) for _ in range(3)
            ]
            entries = [struct.pack("<QQ", at | length << 50, to | zero << 55) for at, length, to, zero in fields]
            os.pwrite(file.fileno(), b"".join(entries), INDEX)
            try:
                outcomes.add(frozenset(Disk(store.stack([base])).read(0, SIZE)) <= {0, ord("b")})
            except HostError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("rebooted", [False, True])
def test_salvage_seals_an_upper_layer_and_those_that_followed_it(store, base, disk, tmp_path, rebooted):
    first, neighbour = disk.uppers[0].info.uuid, Disk(store.stack([base]), [store.create_upper(SIZE, base)])
    neighbour.write(0, b"n" * BLOCK)
    for number, letter in enumerate(b"123"):
        store.switch(disk, lambda _: None)
        disk.write(number * BLOCK, bytes([letter]) * BLOCK)
    store.seal(disk.uppers[0])  # by a capture that then failed
    disk.flush()
    disk.write(3 * BLOCK, b"u" * BLOCK)
    store.switch(disk, lambda _: None)
    if rebooted:
        for path in (tmp_path / "live").iterdir():
            path.unlink()
        store.path(disk.uppers[-1].info.uuid).write_bytes(b"")

    layers = store.salvage(first)
    assert store.salvage(first) == layers
    salvaged = Disk(store.stack([base, *(layer.id for layer in layers)]))
    assert salvaged.read(0, 5 * BLOCK)[::BLOCK] == (b"123bb" if rebooted else b"123ub")
    assert not store.is_sealed(neighbour.uppers[0].info.uuid)
