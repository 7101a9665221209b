"""Incremental gzip decoding in bounded pieces, however well the input was compressed."""

import zlib
from collections.abc import Iterator

from .errors import InvalidRequest

PIECE_BYTES = 256 * 1024
GZIP_FORMAT = 16 + zlib.MAX_WBITS


class Gunzip:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(GZIP_FORMAT)

    def feed(self, data: bytes | memoryview) -> Iterator[bytes]:
        # A member's checksum comes last, so zlib cannot use up a whole member and still hold output back.
        while data:
            if self._member.eof:
                self._member = zlib.decompressobj(GZIP_FORMAT)
            try:
                piece = self._member.decompress(data, PIECE_BYTES)
            except zlib.error as error:
                raise InvalidRequest(f"the body is not valid gzip: {error}") from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if piece:
                yield piece

    def finish(self) -> None:
        if not self._member.eof:
            raise InvalidRequest("the gzip body is cut short")
