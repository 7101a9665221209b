"""An on-disk cache of remote layers' chunks: `<layer id>/<number>`, uncompressed, within a size limit.

The engine reads cached chunks directly, and calls here only on a miss. Eviction is FIFO with a second chance for a
chunk that has been read since it was last considered.
"""

import errno
import functools
import logging
import os
import shutil
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agentenv_host.plugin.blobs import Blob
from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES, ChunkedFile
from agentenv_plugins.ublk_overlaybd.packing import Packing
from agentenv_plugins.ublk_overlaybd.remote_layer import RemoteLayer

log = logging.getLogger(__name__)

ATTEMPTS = 3
"""Downloads of a chunk that arrives corrupt. A blob retries failed transfers itself."""
_LIMIT = "limit"

_Key = tuple[str, int]


class ChunkCache:
    """Thread-safe. Only one process may use the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        self._lock = threading.Lock()
        self._fetching = weakref.WeakValueDictionary[_Key, threading.Lock]()
        self._was_read: dict[str, bytearray] = {}
        self._sizes = OrderedDict[_Key, int]()
        self._used_bytes = 0
        self._limit_bytes: int | None = None
        with suppress(FileNotFoundError, ValueError):
            self._limit_bytes = int((folder / _LIMIT).read_text())
        for status, path in sorted(((path.stat(), path) for path in folder.glob("*/*")), key=lambda f: f[0].st_mtime):
            if path.name.isdigit():
                self._count((path.parent.name, int(path.name)), status.st_size)
            else:
                path.unlink()  # a temporary file left by a crash

    def set_limit(self, limit_bytes: int) -> None:
        """The limit is saved, since the block server may restart while no agent runs."""
        with self._lock:
            changed, self._limit_bytes = limit_bytes != self._limit_bytes, limit_bytes
            self._evict()
            if changed:
                with suppress(OSError):  # on a full disk, evicting matters more
                    (self._folder / _LIMIT).write_text(str(limit_bytes))

    def open(self, layer_id: str, layer: RemoteLayer) -> ChunkedFile:
        packing = layer.contents.packing
        (self._folder / layer_id).mkdir(exist_ok=True)
        was_read = self._was_read.setdefault(layer_id, bytearray(-(-packing.lsmt_bytes // CHUNK_BYTES)))
        fetch = functools.partial(self._fetch, layer_id, packing, functools.cache(layer.address.open))
        return ChunkedFile(os.open(self._folder / layer_id, os.O_RDONLY | os.O_DIRECTORY), was_read, fetch)

    def forget(self, layer_id: str) -> None:
        with self._lock:
            self._was_read.pop(layer_id, None)
            for key in [key for key in self._sizes if key[0] == layer_id]:
                self._used_bytes -= self._sizes.pop(key)
        shutil.rmtree(self._folder / layer_id, ignore_errors=True)

    def _fetch(self, layer_id: str, packing: Packing, blob: Callable[[], Blob], number: int) -> int:
        key, length = (layer_id, number), min(CHUNK_BYTES, packing.lsmt_bytes - number * CHUNK_BYTES)
        with self._lock:
            fetch_lock = self._fetching.setdefault(key, threading.Lock())
        try:
            with fetch_lock:
                if (fd := self._open_if_whole(key, length)) is not None:  # another reader has fetched it
                    return fd
                return self._keep(key, _download(packing, blob(), number * CHUNK_BYTES, length))
        except (AgentenvError, OSError, ValueError) as error:
            log.error("cannot fetch chunk %d of layer %s: %s", number, layer_id, error)
            return -errno.EIO

    def _open_if_whole(self, key: _Key, length: int) -> int | None:
        with suppress(OSError), self._path(key).open("rb", buffering=0) as file:
            if len(file.readall()) == length:
                return os.dup(file.fileno())
        return None

    def _keep(self, key: _Key, data: bytes) -> int:
        """Caches the chunk. The returned descriptor is valid even if it is evicted at once, or the disk is full."""
        draft = self._path(key).with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fdatasync(file.fileno())  # or a power cut could leave a file of zeros under the final name
            with self._lock:
                draft.replace(self._path(key))
                self._count(key, len(data))
                self._evict()
        except OSError as error:
            log.warning("cannot cache chunk %d of layer %s: %s", key[1], key[0], error)
            draft.unlink(missing_ok=True)
        with open(os.memfd_create("chunk"), "wb") as memory:
            memory.write(data)
            return os.dup(memory.fileno())

    def _count(self, key: _Key, size: int) -> None:
        self._used_bytes += size - self._sizes.pop(key, 0)
        self._sizes[key] = size

    def _evict(self) -> None:
        chances = len(self._sizes)  # or readers could keep this going for ever
        while self._limit_bytes is not None and self._used_bytes > self._limit_bytes:
            layer_id, number = key = next(iter(self._sizes))
            was_read = self._was_read.get(layer_id)
            if chances and was_read and was_read[number]:
                chances -= 1
                was_read[number] = 0
                self._sizes.move_to_end(key)
            else:
                self._path(key).unlink(missing_ok=True)
                self._used_bytes -= self._sizes.pop(key)

    def _path(self, key: _Key) -> Path:
        return self._folder / key[0] / str(key[1])


def _download(packing: Packing, blob: Blob, offset: int, length: int) -> bytes:
    for _ in range(ATTEMPTS - 1):
        with suppress(ValueError):
            return packing.read(blob.read, offset, length)
    return packing.read(blob.read, offset, length)
