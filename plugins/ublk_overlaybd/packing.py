"""The format of a layer blob: an LSMT file, optionally in a ZFile, optionally in a tar. Readers raise ValueError."""

import io
import itertools
import tarfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from agentenv_plugins.ublk_overlaybd import chunk_digests, lsmt, zfile
from agentenv_plugins.ublk_overlaybd.chunk_digests import HEAD_BYTES, Read
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES, Index, check_index

MAX_DISK_BYTES = 4 << 40
MAX_ENTRIES = 1 << 23
"""Lower than for our own layers, since a huge index takes memory yet compresses to almost nothing."""
PIECE_BYTES = 1 << 20
_MEMBER = "overlaybd.commit"


@dataclass(frozen=True)
class Packing:
    start: int
    """Where the ZFile or LSMT file begins. Above zero in a tar."""
    lsmt_bytes: int
    compression: zfile.Compression | None
    block_offsets: Sequence[int]

    @property
    def end(self) -> int:
        """Where the ZFile or LSMT file ends."""
        if not self.compression:
            return self.start + self.lsmt_bytes
        table_bytes = (len(self.block_offsets) - 1) * zfile.SIZE_BYTES
        return self.start + self.block_offsets[-1] + table_bytes + zfile.HEADER_BYTES

    def stored_range(self, offset: int, length: int) -> tuple[int, int]:
        """The start and end of the part of the packed file that holds a range of the LSMT file."""
        if not self.compression:
            return self.start + offset, self.start + offset + length
        size, at = self.compression.block_bytes, self.block_offsets
        return self.start + at[offset // size], self.start + at[-(-(offset + length) // size)]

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
    head = packed(0, min(size, HEAD_BYTES)) if size else b""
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


def pack(lsmt_file: Iterable[bytes], output: BinaryIO) -> Packing:
    """Compress it and wrap it in a tar, as upstream's tools do. The same input gives the same bytes.

    The digests of its chunks follow as a second member. Upstream reads only the first.
    """
    start = output.write(_tar_headers(0))
    output.write(zfile.encode_header())
    sizes, digests, total = array("I"), bytearray(), 0
    block_bytes = zfile.WRITTEN.block_bytes
    for chunk in _in_chunks(lsmt_file):
        total += len(chunk)
        digests += chunk_digests.digest_of(chunk)
        for at in range(0, len(chunk), block_bytes):
            sizes.append(output.write(zfile.encode_block(chunk[at : at + block_bytes])))
    output.write(zfile.encode_tail(sizes, total))

    size = output.tell() - start
    output.write(bytes(-size % tarfile.BLOCKSIZE) + chunk_digests.encode_list(bytes(digests)))
    output.seek(0)
    output.write(_tar_headers(size))
    output.flush()
    return Packing(start, total, zfile.WRITTEN, array("Q", itertools.accumulate(sizes, initial=zfile.HEADER_BYTES)))


def _in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    pending = b""
    for piece in pieces:
        pending += piece
        whole = len(pending) - len(pending) % CHUNK_BYTES
        for at in range(0, whole, CHUNK_BYTES):
            yield pending[at : at + CHUNK_BYTES]
        pending = pending[whole:]
    if pending:
        yield pending


def _tar_headers(size: int) -> bytes:
    """Always with a PAX header, so that they have the same length for any size."""
    member = tarfile.TarInfo(_MEMBER)
    member.size, member.pax_headers = size, {"size": str(size)}
    return member.tobuf(tarfile.PAX_FORMAT)
