"""Downloads an image's later layers while an earlier one is being converted."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.errors import HostError
from agentenv_plugins.builder.spool import Spool

LAYERS_AT_ONCE = 4
MIN_SPOOL_BYTES, MAX_SPOOL_BYTES = 1 << 20, 256 << 20
SHARE_OF_FREE_SPACE = 1 / 64
"""For one spool, so that downloads do not fill a disk that is nearly full."""


class Downloads:
    """Nothing is downloaded until a layer is read. A converted layer is reused only on top of the very same layers,
    so once one must be converted, so must all above it. Calls block.
    """

    def __init__(self, blobs: Sequence[Blob], folder: Path) -> None:
        self._blobs = blobs
        self._folder = folder
        self._lock = threading.Lock()
        self._spools: dict[int, Spool] = {}
        self._closed = False

    def chunks(self, index: int) -> Iterator[bytes]:
        """As `Blob.chunks`. Each layer is read at most once, lowest first."""
        spool = self._start_from(index)
        yield from spool.chunks()
        spool.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for spool in self._spools.values():
                spool.close()

    def _start_from(self, first: int) -> Spool:
        share_bytes = int(shutil.disk_usage(self._folder).free * SHARE_OF_FREE_SPACE)
        capacity_bytes = min(max(share_bytes, MIN_SPOOL_BYTES), MAX_SPOOL_BYTES)
        with self._lock:
            if self._closed:
                raise HostError("the download was cancelled")
            for index, blob in enumerate(self._blobs[first : first + LAYERS_AT_ONCE], first):
                if index not in self._spools:
                    self._spools[index] = Spool(blob.chunks(), self._folder, capacity_bytes)
            return self._spools[first]
