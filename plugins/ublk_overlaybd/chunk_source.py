"""Downloads, unpacks and checks the chunks of one remote layer."""

import functools
import hashlib
import json

from agentenv_host.plugin.blobs import BlobAddress
from agentenv_host.plugin.mirror import Chunks
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES
from agentenv_plugins.ublk_overlaybd.remote_layer import RemoteLayer


def key_of(address: BlobAddress, *checked_by: object) -> str:
    """What nodes call a blob among themselves. Every node must make it alike.

    An image can claim any digest, so the key has the server, and with it any password that came with the pull. It also
    has all that a chunk is checked by, so that a wrong one can only be its sender's fault.
    """
    named = address.reader, address.server, address.digest, address.size, *checked_by
    return hashlib.sha256(json.dumps(named).encode()).hexdigest()


class ChunkSource:
    """It is the mirror's `Origin`, if it `is_checked`."""

    def __init__(self, name: str, layer: RemoteLayer, was_read: bytearray) -> None:
        self.name = name
        """Of its folder in the cache."""
        self.was_read = was_read
        """A flag for each chunk, which the engine sets when it reads the chunk from the cache."""
        self.blob = functools.cache(layer.address.open)
        self._packing = layer.contents.packing
        self._digests = layer.digests
        self.is_checked = layer.digests is not None
        listed = hashlib.sha256(layer.digests.listed if layer.digests else b"").hexdigest()
        self.key = key_of(layer.address, self._packing.lsmt_bytes, listed)

    @property
    def chunk_count(self) -> int:
        return len(self.was_read)

    def length(self, number: int) -> int:
        return min(CHUNK_BYTES, self._packing.lsmt_bytes - number * CHUNK_BYTES)

    def check(self, number: int, chunk: bytes) -> None:
        if not self._digests:
            raise ValueError("its layer has no digests")
        self._digests.check(number, chunk)

    def download(self, first: int, last: int) -> Chunks:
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
