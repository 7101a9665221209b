"""An on-disk cache of remote layers' chunks: `<layer id>/<number>`, uncompressed, within a size limit.

The engine reads cached chunks directly, and calls here only on a miss. Eviction is FIFO with a second chance for a
chunk that has been read since it was last considered.

A chunk's file ends in the checksums of its blocks. One that fails them is fetched again, and so is one that an older
block server cached, which has none.
"""

import errno
import functools
import logging
import os
import shutil
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.mirror import Chunks, Mirror
from agentenv_plugins.ublk_overlaybd.chunk_source import ChunkSource
from agentenv_plugins.ublk_overlaybd.engine import CHUNK_BYTES, ChunkedFile, encode_chunk
from agentenv_plugins.ublk_overlaybd.remote_layer import RemoteLayer

log = logging.getLogger(__name__)

ATTEMPTS = 3
"""Downloads of a chunk that arrives corrupt. A blob retries failed transfers itself."""
MAX_WINDOW_CHUNKS = 8
"""The most that one miss fetches, for a reader that goes through a layer in order."""
AHEAD_SHARE = 0.25
"""Of the limit, the most that one window or one trace may fill."""
_LIMIT = "limit"

_Key = tuple[str, int]


class ChunkCache:
    """Thread-safe. Only one process may use the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        self.miss_listeners: list[Callable[[ChunkSource, int], None]] = []
        """Each is told which chunk a reader is about to wait for, and returns at once."""
        self.mirror = Mirror()
        self._lock = threading.Lock()
        self._fetching = weakref.WeakValueDictionary[_Key, threading.Lock]()
        self._was_read: dict[str, bytearray] = {}
        self._shared: dict[str, dict[str, int]] = {}
        """By the key that other nodes ask with: the ids and sizes of the layers that have been opened."""
        self._keys: dict[str, str] = {}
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
        folder, size = self._folder / layer_id, layer.contents.packing.lsmt_bytes
        folder.mkdir(parents=True, exist_ok=True)
        was_read = self._was_read.setdefault(layer_id, bytearray(-(-size // CHUNK_BYTES)))
        if (source := ChunkSource(layer_id, layer, was_read)).is_checked:
            with self._lock:
                self._shared.setdefault(source.key, {})[layer_id] = size
                self._keys[layer_id] = source.key
        fetch = functools.partial(self._fetch, source)
        return ChunkedFile(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), size, was_read, fetch)

    def forget(self, layer_id: str) -> None:
        if layer_id not in self._was_read and not (self._folder / layer_id).exists():
            return
        with self._lock:
            self._was_read.pop(layer_id, None)
            if shared_as := self._keys.pop(layer_id, None):
                del self._shared[shared_as][layer_id]
                if not self._shared[shared_as]:
                    del self._shared[shared_as]
            for key in [key for key in self._sizes if key[0] == layer_id]:
                self._used_bytes -= self._sizes.pop(key)
        shutil.rmtree(self._folder / layer_id, ignore_errors=True)

    def most_ahead(self, count: int) -> int:
        """How many of that many chunks may be fetched before anyone asks for them."""
        limit = self._limit_bytes
        return count if limit is None else min(count, int(limit * AHEAD_SHARE) // CHUNK_BYTES)

    def has(self, source: ChunkSource, number: int) -> bool:
        return (source.name, number) in self._sizes

    def held(self, key: str, number: int) -> bytes | None:
        """For another node."""
        with self._lock:
            layers = [each for each in self._shared.get(key, {}).items() if (each[0], number) in self._sizes]
        for layer_id, size in layers:
            length = min(CHUNK_BYTES, size - number * CHUNK_BYTES)
            with suppress(OSError):
                if _is_sound(stored := self._path((layer_id, number)).read_bytes(), number, length):
                    return stored[:length]
        return None

    def fetch_ahead(self, source: ChunkSource, numbers: Iterable[int]) -> None:
        """With one fetch, caches those of these ascending chunks that are neither here nor on their way."""
        with self._claiming(source, numbers) as claimed:
            if claimed:
                with self._fetching_all(source, claimed) as unpack:
                    self._keep_sound(source, claimed, unpack)

    def _fetch(self, source: ChunkSource, number: int) -> int:
        """Returns a descriptor that is valid even if the chunk is evicted at once, or the disk is full."""
        key = source.name, number
        try:
            source.blob()  # opened before other threads want it, so that all share one login and redirect
            for listener in self.miss_listeners:
                listener(source, number)
            with self._fetch_lock(key):
                if (fd := self._open_if_sound(key, source.length(number))) is not None:  # another has fetched it
                    return fd
                chunk = self._download(source, number)
            with open(os.memfd_create("chunk"), "wb") as memory:
                memory.write(chunk)
                return os.dup(memory.fileno())
        except (AgentenvError, OSError, ValueError) as error:
            log.error("cannot fetch chunk %d of layer %s: %s", number, source.name, error)
            return -errno.EIO

    def _download(self, source: ChunkSource, number: int) -> bytes:
        """Caches it, and returns its file. The same fetch brings the rest of the window."""
        with (
            self._claiming(source, self._window(source, number)[1:]) as following,
            self._fetching_all(source, [number, *following]) as unpack,
        ):
            with suppress(AgentenvError):  # the origin has failed, but a peer may have sent the one that is needed
                self._keep_sound(source, following, unpack)
            with suppress(ValueError):
                return self._keep(source, number, unpack)
        for _ in range(ATTEMPTS - 2):
            with suppress(ValueError):
                return self._keep(source, number, source.download(number, number))
        return self._keep(source, number, source.download(number, number))

    def _fetching_all(self, source: ChunkSource, numbers: Sequence[int]) -> AbstractContextManager[Chunks]:
        """A layer without digests never comes from other nodes, since nothing could show that one had lied."""
        return (self.mirror if source.is_checked else Mirror()).fetching(source, numbers)

    def _window(self, source: ChunkSource, number: int) -> range:
        """As many chunks as are here or on their way just before `number`, so it doubles under a sequential reader."""
        length, longest = 0, min(self.most_ahead(MAX_WINDOW_CHUNKS), source.chunk_count - number)
        while length < longest:
            if (key := (source.name, number - length - 1)) not in self._sizes and key not in self._fetching:
                break
            length += 1
        return range(number, number + max(length, 1))

    def _fetch_lock(self, key: _Key) -> threading.Lock:
        with self._lock:
            return self._fetching.setdefault(key, threading.Lock())

    @contextmanager
    def _claiming(self, source: ChunkSource, numbers: Iterable[int]) -> Iterator[list[int]]:
        """Yields those that are missing and that nobody is fetching. Their readers wait until the block ends."""
        with ExitStack() as locks:
            claimed = []
            for number in numbers if source.name in self._was_read else ():  # or the layer has been deleted
                if not (lock := self._fetch_lock((source.name, number))).acquire(blocking=False):
                    continue
                if self.has(source, number):
                    lock.release()
                else:
                    locks.callback(lock.release)
                    claimed.append(number)
            yield claimed

    def _keep_sound(self, source: ChunkSource, numbers: Iterable[int], unpack: Chunks) -> None:
        for number in numbers:
            try:
                self._keep(source, number, unpack)
            except ValueError as error:
                log.warning("chunk %d of layer %s was fetched ahead, and is dropped: %s", number, source.name, error)

    def _open_if_sound(self, key: _Key, length: int) -> int | None:
        with suppress(OSError), self._path(key).open("rb", buffering=0) as file:
            if _is_sound(file.readall(), key[1], length):
                return os.dup(file.fileno())
            log.warning("the cached chunk %d of layer %s fails its checksums, and is fetched again", key[1], key[0])
        return None

    def _keep(self, source: ChunkSource, number: int, unpack: Chunks) -> bytes:
        self._store((source.name, number), chunk := encode_chunk(unpack(number), number))
        return chunk

    def _store(self, key: _Key, chunk: bytes) -> None:
        draft = self._path(key).with_suffix(".draft")
        try:
            with self._lock:  # so that no file appears in a folder that is being removed
                if key[0] not in self._was_read:
                    return
                draft.parent.mkdir(parents=True, exist_ok=True)
                file = draft.open("wb")
            with file:
                file.write(chunk)  # unsynced, since what a power cut spoils fails its checksums
            with self._lock:
                if key[0] in self._was_read:
                    draft.replace(self._path(key))
                    self._count(key, len(chunk))
                    self._evict()
        except OSError as error:
            log.warning("cannot cache chunk %d of layer %s: %s", key[1], key[0], error)
            draft.unlink(missing_ok=True)

    def _count(self, key: _Key, size: int) -> None:
        self._used_bytes += size - self._sizes.pop(key, 0)
        self._sizes[key] = size

    def _evict(self) -> None:
        chances = len(self._sizes)  # or readers could keep this going for ever
        while self._limit_bytes is not None and self._used_bytes > self._limit_bytes:
            name, number = key = next(iter(self._sizes))
            was_read = self._was_read.get(name)
            if chances and was_read and was_read[number]:
                chances -= 1
                was_read[number] = 0
                self._sizes.move_to_end(key)
            else:
                self._path(key).unlink(missing_ok=True)
                self._used_bytes -= self._sizes.pop(key)

    def _path(self, key: _Key) -> Path:
        return self._folder / key[0] / str(key[1])


def _is_sound(stored: bytes, number: int, length: int) -> bool:
    return len(stored) > length and stored == encode_chunk(stored[:length], number)
