"""Downloads, unpacks and checks the chunks of one remote layer."""

import functools
from collections.abc import Callable

from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES
from agentenv_plugins.ublk_overlaybd.remote_layer import RemoteLayer


class ChunkSource:
    def __init__(self, name: str, layer: RemoteLayer, was_read: bytearray) -> None:
        self.name = name
        """Of its folder in the cache."""
        self.was_read = was_read
        """A flag for each chunk, which the engine sets when it reads the chunk from the cache."""
        self.blob = functools.cache(layer.address.open)
        self._packing = layer.contents.packing
        self._digests = layer.digests

    @property
    def chunk_count(self) -> int:
        return len(self.was_read)

    def length(self, number: int) -> int:
        return min(CHUNK_BYTES, self._packing.lsmt_bytes - number * CHUNK_BYTES)

    def download(self, first: int, last: int) -> Callable[[int], bytes]:
        """With one request. The result gives any of these chunks by its number, or raises ValueError for a bad one."""
        start, end = self._packing.stored_range(first * CHUNK_BYTES, (last - first) * CHUNK_BYTES + self.length(last))
        stored = self.blob().read(start, end - start)

        def read_stored(offset: int, length: int) -> bytes:
            return stored[offset - start : offset - start + length]

        def unpack(number: int) -> bytes:
            chunk = self._packing.read(read_stored, number * CHUNK_BYTES, self.length(number))
            if self._digests:
                self._digests.check(number, chunk)
            return chunk

        return unpack
