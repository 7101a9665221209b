"""Gets the tail of a layer blob, which has its indexes, through the mirror. It runs in the block server.

Of a large layer that is little read, the indexes are much of what a node fetches.
"""

import hashlib
import threading
from dataclasses import dataclass

from agentenv_host.plugin.blobs import BlobAddress
from agentenv_host.plugin.mirror import Chunks, Mirror
from agentenv_plugins.ublk_overlaybd import chunk_digests
from agentenv_plugins.ublk_overlaybd.chunk_source import key_of

MAX_TAIL_BYTES = 16 << 20
KEPT_BYTES = 32 << 20
"""The latest tails stay in memory for other nodes, since a layer's stub has the indexes in another form."""


@dataclass(frozen=True)
class _Tail:
    """An `Origin` of one chunk."""

    address: BlobAddress
    index_digest: str
    head: bytes

    @property
    def key(self) -> str:
        return key_of(self.address, self.index_digest, hashlib.sha256(self.head).hexdigest())

    def length(self, number: int) -> int:
        return chunk_digests.tail_bytes_of(self.index_digest, self.address.size)

    def check(self, number: int, chunk: bytes) -> None:
        chunk_digests.check_ends(self.head, chunk, self.index_digest)

    def download(self, first: int, last: int) -> Chunks:
        tail = self.address.open().read(self.address.size - self.length(0), self.length(0))
        self.check(0, tail)
        return lambda _: tail


class SharedIndexes:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, bytes] = {}
        """Oldest first."""
        self._kept_bytes = 0

    def held(self, key: str) -> bytes | None:
        return self._kept.get(key)

    def fetch(self, mirror: Mirror, address: BlobAddress, index_digest: str, head: bytes) -> bytes | None:
        """None if it is not shared. `head` came from the origin, which shows that the pull may read this blob."""
        origin = _Tail(address, index_digest, head)
        if not (mirror.has_peers and head and origin.length(0) <= MAX_TAIL_BYTES):
            return None
        with mirror.fetching(origin, [0]) as chunks:
            tail = chunks(0)
            with self._lock:
                self._kept_bytes += len(tail) - len(self._kept.pop(origin.key, b""))
                self._kept[origin.key] = tail
                while self._kept_bytes > KEPT_BYTES:
                    self._kept_bytes -= len(self._kept.pop(next(iter(self._kept))))
        return tail
