"""The format of a layer blob: an LSMT file, optionally in a ZFile, optionally in a tar. Readers raise ValueError."""

import io
import tarfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from agentenv_plugins.ublk_overlaybd import lsmt, zfile
from agentenv_plugins.ublk_overlaybd.engine import Index, check_index

MAX_DISK_BYTES = 4 << 40
MAX_ENTRIES = 1 << 23
"""Lower than for our own layers, since a huge index takes memory yet compresses to almost nothing."""
PIECE_BYTES = 1 << 20
_MEMBER = "overlaybd.commit"
_START_BYTES = 8192
"""Enough for a tar's headers and the magic number after them."""

Read = Callable[[int, int], bytes]
"""Takes an offset and a length."""


@dataclass(frozen=True)
class Packing:
    start: int
    """Where the ZFile or LSMT file begins. Above zero in a tar."""
    lsmt_bytes: int
    compression: zfile.Compression | None
    block_offsets: Sequence[int]

    def read(self, packed: Read, offset: int, length: int) -> bytes:
        """A range of the LSMT file, with one read of the packed one."""
        if offset < 0 or offset + length > self.lsmt_bytes:
            raise ValueError("it is cut short")
        if not length:
            return b""
        if not self.compression:
            return packed(self.start + offset, length)
        size, at = self.compression.block_bytes, self.block_offsets
        first, end = offset // size, -(-(offset + length) // size)
        stored = packed(self.start + at[first], at[end] - at[first])
        blocks = (
            zfile.decode_block(
                stored[at[number] - at[first] : at[number + 1] - at[first]],
                min(size, self.lsmt_bytes - number * size),
                self.compression,
            )
            for number in range(first, end)
        )
        return b"".join(blocks)[offset % size :][:length]

    def pieces(self, packed: Read, offset: int, length: int) -> Iterator[bytes]:
        for at in range(offset, offset + length, PIECE_BYTES):
            yield self.read(packed, at, min(PIECE_BYTES, offset + length - at))


@dataclass(frozen=True)
class Contents:
    packing: Packing
    info: lsmt.LayerInfo
    index: Index


def examine(packed: Read, size: int) -> Contents:
    """Reads and validates the metadata and the index, but not the data."""
    packing = _packing(packed, size)
    lsmt.decode_header(packing.read(packed, 0, lsmt.HEADER_BYTES))
    trailer = packing.read(packed, packing.lsmt_bytes - lsmt.HEADER_BYTES, lsmt.HEADER_BYTES)
    info = lsmt.decode_trailer(trailer, packing.lsmt_bytes)
    if not 0 < info.virtual_bytes <= MAX_DISK_BYTES or info.entry_count > MAX_ENTRIES:
        raise ValueError(f"it claims a disk of {info.virtual_bytes} bytes in {info.entry_count} pieces")
    index = Index(packing.read(packed, info.index_offset, info.entry_count * lsmt.ENTRY_BYTES), info.index_offset)
    check_index(index, info.virtual_bytes)
    return Contents(packing, info, index)


def _packing(packed: Read, size: int) -> Packing:
    head = packed(0, min(size, _START_BYTES)) if size else b""
    start = 0
    if not head.startswith((zfile.MAGIC, lsmt.MAGIC)):
        start, size = _first_member(head, size)
    if not head.startswith(zfile.MAGIC, start):
        return Packing(start, size, None, ())
    if size < 2 * zfile.HEADER_BYTES:
        raise ValueError("it is cut short")
    trailer = zfile.decode_trailer(packed(start + size - zfile.HEADER_BYTES, zfile.HEADER_BYTES), size)
    table = packed(start + trailer.table_offset, trailer.block_count * zfile.SIZE_BYTES) if trailer.block_count else b""
    return Packing(start, trailer.original_bytes, trailer.compression, zfile.decode_table(table, trailer))


def _first_member(head: bytes, size: int) -> tuple[int, int]:
    try:
        with tarfile.open(fileobj=io.BytesIO(head), mode="r:") as archive:
            member = archive.next()
    except (tarfile.TarError, ValueError, ArithmeticError, IndexError, MemoryError, RecursionError):
        member = None
    if not member:
        raise ValueError("it is not an overlaybd layer: it starts like none of LSMT, ZFile and tar")
    if not 0 <= member.size <= size - member.offset_data:
        raise ValueError("it is cut short")
    return member.offset_data, member.size


def pack(lsmt_file: Iterable[bytes], output: BinaryIO) -> None:
    """Compress it and wrap it in a tar, as upstream's tools do. The same input gives the same bytes."""
    start = output.write(_tar_headers(0))
    output.write(zfile.encode_header())
    sizes, pending, total = array("I"), b"", 0
    block_bytes = zfile.WRITTEN.block_bytes
    for piece in lsmt_file:
        total, pending = total + len(piece), pending + piece
        whole = len(pending) - len(pending) % block_bytes
        for at in range(0, whole, block_bytes):
            sizes.append(output.write(zfile.encode_block(pending[at : at + block_bytes])))
        pending = pending[whole:]
    if pending:
        sizes.append(output.write(zfile.encode_block(pending)))
    output.write(zfile.encode_tail(sizes, total))

    size = output.tell() - start
    output.write(bytes(-size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE))
    output.seek(0)
    output.write(_tar_headers(size))
    output.flush()


def _tar_headers(size: int) -> bytes:
    """Always with a PAX header, so that they have the same length for any size."""
    member = tarfile.TarInfo(_MEMBER)
    member.size, member.pax_headers = size, {"size": str(size)}
    return member.tobuf(tarfile.PAX_FORMAT)
