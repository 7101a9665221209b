"""ZFile, overlaybd's compressed format, in which any block can be read alone. No I/O. Decoders raise ValueError.

A file is a header, compressed blocks, a table of their sizes, and a trailer. All is little-endian.
"""

import itertools
import struct
from array import array
from dataclasses import dataclass

import google_crc32c
import lz4.block
import zstandard

HEADER_BYTES = 512
SIZE_BYTES = 4
MAX_BLOCKS = 1 << 25
MAX_BLOCK_BYTES = 1 << 16
MAGIC = b"ZFile\0\1\0" + bytes.fromhex("74756a692e79796640416c6962616261")

_FIELDS = struct.Struct("<24sIIQQQQI4xIBx?5xI?7x")
_DIGEST = slice(28, 32)
_CHECKSUM = struct.Struct("<I")
_BLOCK_SEED = 100007
_IS_HEADER, _IS_DATA, _IS_SEALED, _HAS_DIGEST, _TABLE_IS_COMPRESSED = 1, 2, 4, 16, 32
_ALGORITHMS = {1: "lz4", 2: "zstd"}


@dataclass(frozen=True)
class Compression:
    algorithm: str
    block_bytes: int
    checksums: bool


@dataclass(frozen=True)
class Trailer:
    compression: Compression
    original_bytes: int
    table_offset: int
    table_checksum: int | None

    @property
    def block_count(self) -> int:
        return -(-self.original_bytes // self.compression.block_bytes)


WRITTEN = Compression("lz4", 4096, checksums=True)
"""Upstream's default, which all of its releases read."""


def _crc(data: bytes, seed: int = 0) -> int:
    """CRC-32C without the usual inversions."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


def decode_trailer(block: bytes, file_bytes: int) -> Trailer:
    if len(block) != HEADER_BYTES or not block.startswith(MAGIC):
        raise ValueError("it has no ZFile trailer")
    _, _, digest, flags, offset, count, original, table_crc, block_bytes, algorithm, dictionary, _, checksums = (
        _FIELDS.unpack_from(block)
    )
    if flags & _HAS_DIGEST and digest != _crc(block[: _DIGEST.start] + bytes(4) + block[_DIGEST.stop :]):
        raise ValueError("its ZFile trailer fails its checksum")
    if flags & (_IS_HEADER | _IS_DATA | _IS_SEALED) != _IS_DATA | _IS_SEALED:
        raise ValueError("its ZFile trailer has the wrong flags")
    # Old files have junk in the reserved flags, but no digest.
    if dictionary or (flags & _HAS_DIGEST and flags & _TABLE_IS_COMPRESSED):
        raise ValueError("it has a dictionary or a compressed table, which are not supported")
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"its compression, number {algorithm}, is neither LZ4 nor zstd")
    if not 512 <= block_bytes <= MAX_BLOCK_BYTES:
        raise ValueError(f"its blocks of {block_bytes} bytes are out of range")
    compression = Compression(_ALGORITHMS[algorithm], block_bytes, checksums)
    trailer = Trailer(compression, original, offset, table_crc if flags & _HAS_DIGEST else None)
    if count != trailer.block_count or count > MAX_BLOCKS:
        raise ValueError(f"{count} blocks are too many, or cannot hold its {original} bytes")
    if offset < HEADER_BYTES or offset + count * SIZE_BYTES > file_bytes - HEADER_BYTES:
        raise ValueError("its table of blocks lies outside the file")
    return trailer


def decode_table(table: bytes, trailer: Trailer) -> "array[int]":
    """Where each block starts, and where the last one ends."""
    if trailer.table_checksum not in (None, _crc(table)):
        raise ValueError("its table of blocks fails its checksum")
    sizes = array("I", table)
    offsets = array("Q", itertools.accumulate(sizes, initial=HEADER_BYTES))
    if offsets[-1] > trailer.table_offset or max(sizes, default=0) > 2 * trailer.compression.block_bytes:
        raise ValueError("its table of blocks has impossible sizes")
    return offsets


def decode_block(stored: bytes, length: int, compression: Compression) -> bytes:
    if compression.checksums:
        stored, checksum = stored[: -_CHECKSUM.size], stored[-_CHECKSUM.size :]
        if checksum != _CHECKSUM.pack(_crc(stored, _BLOCK_SEED)):
            raise ValueError("a block fails its checksum")
    try:
        if compression.algorithm == "lz4":
            block: bytes = lz4.block.decompress(stored, uncompressed_size=length)
        else:  # as a stream, since the size that a frame claims would be allocated unchecked
            block = zstandard.ZstdDecompressor().stream_reader(stored).read(length + 1)
    except (lz4.block.LZ4BlockError, zstandard.ZstdError) as error:
        raise ValueError("a block does not decompress") from error
    if len(block) != length:
        raise ValueError("a block decompresses to the wrong size")
    return block


def encode_block(block: bytes) -> bytes:
    stored: bytes = lz4.block.compress(block, store_size=False)
    return stored + _CHECKSUM.pack(_crc(stored, _BLOCK_SEED))


def encode_header() -> bytes:
    return _encode(_IS_HEADER, 0, 0, 0, 0)


def encode_tail(sizes: "array[int]", original_bytes: int) -> bytes:
    """What follows the blocks."""
    table = sizes.tobytes()
    return table + _encode(_IS_SEALED, HEADER_BYTES + sum(sizes), len(sizes), original_bytes, _crc(table))


def _encode(flags: int, *table: int) -> bytes:
    options = WRITTEN.block_bytes, 1, False, 0, WRITTEN.checksums
    block = bytearray(HEADER_BYTES)
    _FIELDS.pack_into(block, 0, MAGIC, _FIELDS.size, 0, flags | _IS_DATA | _HAS_DIGEST, *table, *options)
    block[_DIGEST] = _CHECKSUM.pack(_crc(bytes(block)))
    return bytes(block)
