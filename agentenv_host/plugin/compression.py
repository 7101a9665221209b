"""Compressed tars, told apart by their content, since names and media types are often wrong."""

import gzip
import io
from typing import IO

import zstandard

_GZIP, _ZSTD, _ZSTD_SKIPPABLE = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x2a\x4d\x18"


def decompressed(stream: io.BufferedReader) -> IO[bytes] | gzip.GzipFile:
    """One peek at `stream` must give its first four bytes."""
    start = stream.peek(4)[:4]
    if start.startswith(_GZIP):
        return gzip.GzipFile(fileobj=stream)
    if start == _ZSTD or start[1:] == _ZSTD_SKIPPABLE:
        return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
    return stream
