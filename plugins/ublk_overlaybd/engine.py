"""Python wrappers of the C engine's objects. Each holds references to all that its C object borrows."""

import enum
import errno
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from agentenv_plugins.ublk_overlaybd import lsmt
from agentenv_plugins.ublk_overlaybd._engine import ffi, lib

BLOCK_BYTES: int = lib.BLOCK_BYTES
CHUNK_BYTES: int = lib.CACHE_CHUNK_BYTES
CHECKSUM_BYTES = 4


def check(result: int) -> int:
    """The engine returns -errno."""
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def block_checksums(blocks: bytes, offset: int) -> bytes:
    """Of whole blocks, which lie at `offset` in their layer's file."""
    checksums = ffi.new("uint32_t[]", len(blocks) // BLOCK_BYTES)
    lib.block_checksums(ffi.from_buffer(blocks), len(checksums), offset // BLOCK_BYTES, checksums)
    return bytes(ffi.buffer(checksums))


def file_checksums(fd: int, start: int, end: int) -> bytes:
    """In one call, so that a large file does not wait for the GIL again and again."""
    checksums = ffi.new("uint32_t[]", (end - start) // BLOCK_BYTES)
    check(lib.file_checksums(fd, len(checksums), start // BLOCK_BYTES, checksums))
    return bytes(ffi.buffer(checksums))


def encode_chunk(chunk: bytes, number: int) -> bytes:
    """The file of a cached chunk: whole blocks, and their checksums."""
    blocks = chunk + bytes(-len(chunk) % BLOCK_BYTES)
    return blocks + block_checksums(blocks, number * CHUNK_BYTES)


class Mapping(NamedTuple):
    offset: int
    length: int
    file_offset: int | None
    """None for zeros."""


@dataclass(frozen=True)
class Index:
    entries: bytes
    data_end: int

    @classmethod
    def built_by(cls, fill: Callable[[Any], int]) -> "Index":
        index = ffi.new("struct layer_index *")
        try:
            check(fill(index))
            return cls(bytes(ffi.buffer(index.entries, index.count * lsmt.ENTRY_BYTES)), index.data_end)
        finally:
            lib.index_free(index)

    def mappings(self) -> Iterator[Mapping]:
        """In order, without the padding."""
        entries, decoded = ffi.from_buffer("struct index_entry[]", self.entries), ffi.new("struct mapping *")
        for number in range(len(entries)):
            if lib.index_decode(entries + number, decoded):
                yield Mapping(decoded.offset, decoded.length, None if decoded.zeroed else decoded.file_offset)


def check_index(index: Index, size: int) -> None:
    """Raises ValueError unless the index is valid for a disk of that size."""
    Stack().under(LayerFile(-1), index, size)


class LayerFile:
    """The data file of a sealed layer. Takes ownership of the descriptor."""

    path = ""
    """By which an error names it."""

    def __init__(self, fd: int, checksums: bytes | None = None) -> None:
        self.native = ffi.new("struct layer_file *", {"fd": fd})
        if fd >= 0:
            weakref.finalize(self, os.close, fd).atexit = False
        if checksums:
            self.native.checksums = self._checksums = ffi.from_buffer("uint32_t[]", checksums)
            self.native.block_count = len(self._checksums)


class ChunkedFile(LayerFile):
    """A remote layer's cached chunks. On a miss the reading thread calls `fetch`, which returns a descriptor."""

    def __init__(self, folder_fd: int, size: int, was_read: bytearray, fetch: Callable[[int], int]) -> None:
        super().__init__(folder_fd)
        self.native.block_count = -(-size // BLOCK_BYTES)
        self._borrowed = ffi.new_handle(fetch), ffi.from_buffer("uint8_t[]", was_read)
        self.native.context, self.native.was_read = self._borrowed
        self.native.fetch = lib.fetch_chunk


@ffi.def_extern(error=-errno.EIO)  # type: ignore[untyped-decorator]
def fetch_chunk(context: Any, chunk: int) -> int:
    return int(ffi.from_handle(context)(chunk))


class Stack:
    """Sealed layers, merged. A new one is empty, and reads as zeros."""

    def __init__(self, files: tuple[LayerFile, ...] = (), size: int = 0) -> None:
        self.size = size
        self.files = files
        self.native = ffi.gc(ffi.new("struct layer_stack *"), lib.stack_free)

    def under(self, file: LayerFile, index: Index, size: int) -> "Stack":
        """Returns this stack with one more layer on top. Raises ValueError if the index is invalid."""
        merged = Stack((*self.files, file), size)
        entries = ffi.from_buffer("struct index_entry[]", index.entries)
        fields = {"entries": entries, "count": len(entries), "data_end": index.data_end}
        result = lib.stack_push(self.native, file.native, ffi.new("struct layer_index *", fields), size, merged.native)
        if result == -errno.EBADMSG:
            raise ValueError("its index is out of order or range")
        check(result)
        return merged

    def damaged_paths(self) -> set[str]:
        """Of its layers in which a read has met damage."""
        return {file.path for file in self.files if file.native.damaged}

    def extents(self) -> Iterator[range]:
        """What its layers map, zeros too, in rising order."""
        for number in range(self.native.count):
            extent = self.native.extents[number]
            yield range(extent.offset, extent.offset + extent.length)

    def read_extents(self) -> bytearray:
        """In one call, so that it does not wait for the GIL again and again. They do not stay in the page cache."""
        data = bytearray(sum(map(len, self.extents())))
        check(lib.stack_read_extents(self.native, ffi.from_buffer(data), lib.READ_AND_DROP))
        return data

    def write_difference(
        self, layer: BinaryIO, reserve_bytes: int, image: BinaryIO, size: int, zeros: Sequence[range] = ()
    ) -> Index:
        ranges = ffi.new("uint64_t[][2]", [(each.start, len(each)) for each in zeros])
        source = image.fileno(), size, (ranges, len(zeros))
        return Index.built_by(
            lambda index: lib.write_difference(layer.fileno(), reserve_bytes, *source, self.native, index)
        )

    def write_merged(self, layer: BinaryIO, reserve_bytes: int) -> Index:
        return Index.built_by(lambda index: lib.write_merged(layer.fileno(), reserve_bytes, self.native, index))


class Upper:
    """A writable layer, or one that a capture has frozen and not yet sealed."""

    def __init__(
        self, info: lsmt.LayerInfo, data: BinaryIO, live_map: BinaryIO, saved_map: BinaryIO, folder_fd: int
    ) -> None:
        self.info = info
        self.data = data
        self.tail = b""
        """What its first seal put after the data."""
        self._maps = live_map, saved_map
        files = ffi.new("struct upper_files *", (data.fileno(), live_map.fileno(), saved_map.fileno(), folder_fd))
        opened = ffi.new("struct upper **")
        check(lib.upper_open(files, info.virtual_bytes, opened))
        self.native = ffi.gc(opened[0], lib.upper_close)

    def is_empty(self) -> bool:
        return bool(lib.upper_is_empty(self.native))

    def flush(self) -> None:
        check(lib.upper_flush(self.native))

    def index(self) -> Index:
        return Index.built_by(lambda index: lib.upper_index(self.native, index))


class Failure(enum.IntFlag):
    READ = lib.DISK_READ_FAILED
    WRITE = lib.DISK_WRITE_FAILED
    DAMAGED = lib.DISK_DAMAGED


class Disk:
    """What a front end serves. The last upper layer takes the writes; with none it is read-only."""

    def __init__(self, sealed: Stack, uppers: Sequence[Upper] = (), *, uncached: bool = False) -> None:
        self.size = sealed.size
        native = lib.disk_open(self.size, sealed.native, uncached)
        if not native:
            raise MemoryError
        self.native = ffi.gc(native, lib.disk_close)
        self.set_layers(sealed, uppers)

    def set_layers(self, sealed: Stack, uppers: Sequence[Upper]) -> None:
        check(lib.disk_set_layers(self.native, sealed.native, [upper.native for upper in uppers], len(uppers)))
        self.sealed = sealed
        self.uppers = tuple(uppers)

    def read(self, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        check(lib.disk_read(self.native, ffi.from_buffer(buffer), length, offset))
        return bytes(buffer)

    def write(self, offset: int, data: bytes) -> None:
        check(lib.disk_write(self.native, ffi.from_buffer(data), len(data), offset))

    def discard(self, offset: int, length: int) -> None:
        check(lib.disk_discard(self.native, length, offset))

    def flush(self) -> None:
        check(lib.disk_flush(self.native))

    def take_failures(self) -> Failure:
        """Those since the last call."""
        return Failure(lib.disk_take_failures(self.native))

    def was_used(self) -> bool:
        """Whether it has been read or written since the last call."""
        return bool(lib.disk_was_used(self.native))
