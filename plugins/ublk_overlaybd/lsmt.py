"""The header and trailer of an overlaybd layer (LSMT 1.1). No I/O.

A layer is a header, data, a sorted index of 16-byte entries, and a trailer. All is little-endian.
"""

import struct
from dataclasses import dataclass, replace

HEADER_BYTES = 4096
ENTRY_BYTES = 16
MAX_ENTRIES = 1 << 26
NO_PARENT = "00000000-0000-0000-0000-000000000000"
MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")

_FIELDS = struct.Struct("<24sIIQQQ37s37s2xBB256s")
_IS_HEADER, _IS_DATA, _IS_SEALED = 1, 2, 4
_VERSION, _SUB_VERSION = 1, 1


@dataclass(frozen=True)
class LayerInfo:
    uuid: str
    parent_uuid: str
    virtual_bytes: int
    comment: str = ""
    index_offset: int = 0
    """Also where the data ends. Zero until the layer is sealed."""
    entry_count: int = 0

    def sealed(self, index: bytes, data_end: int) -> "LayerInfo":
        return replace(self, index_offset=data_end, entry_count=len(index) // ENTRY_BYTES)


def encode_header(info: LayerInfo) -> bytes:
    return _encode(info, _IS_HEADER)


def encode_tail(info: LayerInfo, index: bytes) -> bytes:
    """What follows the data: the index, zeros up to a whole block, and the trailer."""
    return index + bytes(-(info.index_offset + len(index)) % HEADER_BYTES) + _encode(info, 0)


def _encode(info: LayerInfo, flags: int) -> bytes:
    return _FIELDS.pack(
        MAGIC,
        _FIELDS.size,
        flags | _IS_DATA | (_IS_SEALED if info.index_offset else 0),
        info.index_offset,
        info.entry_count,
        info.virtual_bytes,
        info.uuid.encode(),
        info.parent_uuid.encode(),
        _VERSION,
        _SUB_VERSION,
        info.comment.encode(),
    ).ljust(HEADER_BYTES, b"\0")


def decode_header(block: bytes) -> LayerInfo:
    """Its index fields may be zero or junk. Raises ValueError."""
    return _decode(block, "header", _IS_HEADER | _IS_DATA, _IS_HEADER | _IS_DATA)


def decode_trailer(block: bytes, file_bytes: int) -> LayerInfo:
    """Raises ValueError, unless the layer is sealed and its index lies within the file."""
    info = _decode(block, "trailer", _IS_HEADER | _IS_DATA | _IS_SEALED, _IS_DATA | _IS_SEALED)
    index_end = info.index_offset + info.entry_count * ENTRY_BYTES
    if info.index_offset < HEADER_BYTES or index_end > file_bytes - HEADER_BYTES:
        raise ValueError("its index lies outside the file")
    if info.entry_count > MAX_ENTRIES:
        raise ValueError(f"its index has over {MAX_ENTRIES} entries")
    return info


def _decode(block: bytes, what: str, flag_mask: int, wanted_flags: int) -> LayerInfo:
    if len(block) != HEADER_BYTES or not block.startswith(MAGIC):
        raise ValueError(f"it has no LSMT {what}")
    _, _, flags, offset, count, virtual_bytes, uuid, parent, version, _, comment = _FIELDS.unpack_from(block)
    if flags & flag_mask != wanted_flags:
        raise ValueError(f"its {what} has the wrong flags")
    if version > _VERSION:
        raise ValueError(f"its format version, {version}, is newer than this program")
    return LayerInfo(_text(uuid), _text(parent), virtual_bytes, _text(comment), offset, count)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
