"""Sparse images as dicts of blocks, and devices that present them as files in memory."""

import fcntl
import io
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BLOCK_BYTES = 4096
BLOCKS_PER_MIB = 256
ZEROS = bytes(BLOCK_BYTES)
PAGES = 4
"""Of a guest's memory. It also uses only as many blocks of each disk."""


@dataclass(frozen=True)
class Image:
    """A layer, or what a stack of them holds."""

    count: int
    blocks: dict[int, bytes]

    @classmethod
    def of_values(cls, count, values):
        return cls(count, {number: value.to_bytes(8).ljust(BLOCK_BYTES, b"\0") for number, value in values.items()})

    @classmethod
    def of_file(cls, file):
        return file.image if isinstance(file, ImageFile) else cls.of_fd(file.fileno())

    @classmethod
    def of_fd(cls, fd):
        blocks, offset = {}, 0
        with suppress(OSError):  # there is no data after the offset
            while True:
                offset = os.lseek(fd, offset, os.SEEK_DATA)
                blocks[offset // BLOCK_BYTES] = os.pread(fd, BLOCK_BYTES, offset)
                offset += BLOCK_BYTES
        return cls(os.fstat(fd).st_size // BLOCK_BYTES, blocks)

    @classmethod
    def of_stack(cls, images):
        return cls(images[-1].count, {number: block for image in images for number, block in image.blocks.items()})

    @property
    def mib(self):
        return self.count // BLOCKS_PER_MIB

    def values(self):
        """The number that each block begins with, of those that a guest uses."""
        return tuple(int.from_bytes(self.blocks.get(number, ZEROS)[:8]) for number in range(PAGES))

    def changes_since(self, older):
        numbers = self.blocks.keys() | older.blocks.keys()
        changed = [n for n in sorted(numbers) if self.blocks.get(n, ZEROS) != older.blocks.get(n, ZEROS)]
        return Image(self.count, {number: self.blocks.get(number, ZEROS) for number in changed})


class ImageFile(io.BytesIO):
    """In place of a sparse file, since how exact the holes of a real one are depends on the machine."""

    def __init__(self, image, on_close=lambda file: None):
        self.image = image
        self._on_close = on_close

    def close(self):
        self._on_close(self)
        super().close()


class Device:
    def __init__(self, name, layers, image, *, writable):
        self.name = name
        self.layers = layers
        self.writable = writable
        self.mib = image.mib
        # For a writable disk: what it held at its last switch, and the layers switched away from since its last rebase.
        self.below = image
        self.switched = []
        self.sealed = ()
        self._fd = os.memfd_create("device", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self.path = Path(f"/proc/self/fd/{self._fd}")
        os.ftruncate(self._fd, image.count * BLOCK_BYTES)
        self.write(image)
        if not writable:
            fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)

    def write(self, image):
        for number, block in image.blocks.items():
            os.pwrite(self._fd, block, number * BLOCK_BYTES)

    def read(self):
        return self._last if self._fd is None else Image.of_fd(self._fd)

    def values(self):
        return tuple(int.from_bytes(os.pread(self._fd, 8, number * BLOCK_BYTES)) for number in range(PAGES))

    def close(self):
        self._last = self.read() if self.writable else None
        os.close(self._fd)
        self._fd = None
