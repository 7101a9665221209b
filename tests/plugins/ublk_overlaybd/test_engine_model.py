"""The layer engine, held to a plain byte array through writes, discards, seals, merges and reopens."""

import os
import random
import shutil
import uuid

import pytest

from agentenv_plugins.ublk_overlaybd._engine import lib
from agentenv_plugins.ublk_overlaybd.engine import Disk
from agentenv_plugins.ublk_overlaybd.layer_store import LayerStore
from tests.plugins.ublk_overlaybd.spec_reader import read_stack

BLOCK = 4096
SIZE = (9 << 20) + 3 * BLOCK  # spans three pages of the block map, and more than one index entry holds
STEPS = 120


class Walk:
    def __init__(self, folder, seed):
        self.rng = random.Random(seed)
        self.folder = folder
        self.open_store()
        self.model = bytearray(SIZE)
        self.sealed = []
        self.sealed = [self.difference(self.model)]
        self.disk = Disk(self.store.stack(self.sealed), [self.store.create_upper(SIZE, self.sealed[-1])])
        self.unflushed = []

    def open_store(self):
        self.store = LayerStore(self.folder / "layers", self.folder / "live")

    def span(self):
        """Mostly small and near a boundary, where the faults are."""
        rng = self.rng
        unit = rng.choice([1, 512, BLOCK, BLOCK])
        near = rng.choice([0, 4 << 20, 8 << 20, SIZE, rng.randrange(SIZE)])
        offset = min(max(near + rng.randint(-40_000, 40_000), 0) // unit * unit, SIZE)
        length = rng.randint(0, rng.choice([9_000, 9_000, 9_000, 90_000, 90_000, 2 * SIZE])) // unit * unit
        return offset, min(length, SIZE - offset)

    def data(self, length):
        return (self.rng.randbytes(8191) * (length // 8191 + 1))[:length]

    def difference(self, model):
        """Change `model` through a sparse image, as a memory capture does, and return the new layer."""
        with (self.folder / "image").open("w+b") as image:
            image.truncate(SIZE)
            for _ in range(6):
                offset, length = (number // BLOCK * BLOCK for number in self.span())
                piece = self.rng.choice([self.data(length), bytes(length), bytes(model[offset : offset + length])])
                model[offset : offset + length] = piece
                image.seek(offset)
                image.write(piece)
            image.flush()
            return self.store.write_difference(str(uuid.uuid4()), image, self.sealed).id

    def change(self, offset, data):
        self.model[offset : offset + len(data)] = data
        self.unflushed.append((offset, len(data)))

    # The steps.

    def write(self):
        offset, length = self.span()
        self.disk.write(offset, data := self.data(length))
        self.change(offset, data)

    def try_write(self):
        """As ublk's ring thread does. It takes only whole blocks."""
        unit = self.rng.choice([1, BLOCK])
        offset, length = (number // unit * unit for number in self.span())
        is_taken = lib.disk_try_write(self.disk.native, data := self.data(length), length, offset)
        assert is_taken == (offset % BLOCK == length % BLOCK == 0)
        if is_taken:
            self.change(offset, data)

    def discard(self):
        offset, length = self.span()
        self.disk.discard(offset, length)
        self.change(offset, bytes(length))

    def flush(self):
        self.disk.flush()
        self.unflushed = []

    def evict(self):
        """A read then finds some of its bytes in the page cache, and has to wait for the rest."""
        self.flush()
        for path in self.store.folder.glob("*.lsmt"):
            with path.open("rb") as layer:
                os.posix_fadvise(layer.fileno(), self.rng.randrange(path.stat().st_size), 0, os.POSIX_FADV_DONTNEED)

    def switch(self):
        """Also what a capture that fails afterwards leaves."""
        self.store.switch(self.disk, lambda uppers: None)

    def seal(self):
        self.switch()
        self.sealed += [self.store.seal(upper).id for upper in self.disk.uppers[:-1]]
        self.rebase()
        assert read_stack([self.store.path(layer) for layer in self.sealed]) == self.model

    def merge(self):
        start = self.rng.randrange(len(self.sealed))
        end = self.rng.randint(start + 1, len(self.sealed))
        run = self.sealed[start:end]
        self.sealed[start:end] = [self.store.write_merged(str(uuid.uuid4()), run).id]
        self.store.delete(run)
        self.disk.set_layers(self.store.stack(self.sealed), self.disk.uppers)

    def add_difference(self):
        self.seal()
        self.sealed.append(self.difference(self.model))
        self.rebase()

    def rebase(self):
        self.disk.set_layers(self.store.stack(self.sealed), self.disk.uppers[-1:])

    def reopen(self):
        """As after a kill of the block server: nothing is flushed or closed first."""
        uppers = [upper.info.uuid for upper in self.disk.uppers]
        self.open_store()
        self.disk = Disk(self.store.stack(self.sealed), [self.store.open_upper(upper) for upper in uppers])

    def lose_power(self):
        """Bytes written since the last flush may be old or new. All others must be as they were."""
        shutil.rmtree(self.folder / "live")
        self.reopen()
        for offset, length in self.unflushed:
            self.model[offset : offset + length] = self.disk.read(offset, length)
        self.unflushed = []


@pytest.mark.parametrize("seed", range(6))
def test_a_disk_reads_as_a_byte_array_would(tmp_path, seed):
    walk = Walk(tmp_path, seed)
    rare = [walk.flush, walk.evict, walk.switch, walk.seal, walk.merge, walk.add_difference]
    rare += [walk.reopen, walk.lose_power]
    for number in range(STEPS):
        step = walk.rng.choice([*[walk.write] * 8, *[walk.try_write] * 4, *[walk.discard] * 4, *rare])
        step()
        offset, length = (0, SIZE) if step in rare else walk.span()
        same = walk.disk.read(offset, length) == walk.model[offset : offset + length]
        assert same, f"after step {number}, {step.__name__}"
        assert walk.store.path(walk.disk.uppers[-1].info.uuid).stat().st_size <= BLOCK + SIZE
