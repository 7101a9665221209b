"""The folder of layers.

`<uuid>.lsmt` is a layer; while it is open for writing, `<uuid>.map` is beside it. `<uuid>.remote` stands for a
layer whose data is in a registry or the snapshot store.
"""

import errno
import functools
import io
import logging
import os
import shutil
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from agentenv_host.plugin.errors import DamagedError, InvalidError
from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.storage import Layer
from agentenv_plugins.ublk_overlaybd import lsmt, sealed_layer
from agentenv_plugins.ublk_overlaybd.chunk_cache import ChunkCache
from agentenv_plugins.ublk_overlaybd.engine import BLOCK_BYTES, Disk, Index, LayerFile, Stack, Upper, check_index
from agentenv_plugins.ublk_overlaybd.remote_layer import RemoteLayer
from agentenv_plugins.ublk_overlaybd.sealed_layer import SealedLayer

log = logging.getLogger(__name__)

_HINT = "agentenv verify lists what that affects"


class _SharedFile(io.FileIO):
    """Closes when it is garbage collected with the last upper layer that uses it, without a ResourceWarning."""

    def __del__(self) -> None:
        self.close()


class _Stamp(NamedTuple):
    """Tells whether a file has been replaced or changed."""

    path: str
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: str) -> "_Stamp":
        status = os.stat(path)
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)


class LayerStore:
    """Safe to share between threads. Its calls block."""

    def __init__(self, folder: Path, live_maps: Path, reserve_bytes: int = 0, chunks: ChunkCache | None = None) -> None:
        """Without `chunks`, remote layers open but their data cannot be read."""
        self.reserve_bytes = reserve_bytes
        self.folder = folder
        self._chunks = chunks
        self._live_maps = live_maps
        for path in (folder, live_maps):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder_fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._folder_fd)
        self._lock = threading.Lock()
        self._stacks = weakref.WeakValueDictionary[tuple[_Stamp, ...], Stack]()
        self._files = weakref.WeakValueDictionary[_Stamp, LayerFile]()

    def path(self, layer_id: str) -> Path:
        return Path(self._file(layer_id, "lsmt"))

    def _file(self, layer_id: str, suffix: str, folder: Path | None = None) -> str:
        """Every start makes and deletes an upper layer, and pathlib would take longer than the kernel."""
        return f"{folder or self.folder}/{_canonical(layer_id)}.{suffix}"

    def ids(self) -> set[str]:
        names = os.listdir(self.folder)  # as paths, tens of thousands would take several times as long
        return {name.rpartition(".")[0] for name in names if name.endswith((".lsmt", ".remote"))}

    def delete(self, layer_ids: Iterable[str]) -> None:
        for layer_id in layer_ids:
            self.delete_maps(layer_id)
            self.path(layer_id).unlink(missing_ok=True)
            if self._remote_path(layer_id).exists():
                if self._chunks:
                    self._chunks.forget(layer_id)
                self._remote_path(layer_id).unlink()

    def stack(self, layer_ids: Sequence[str]) -> Stack:
        """Opens sealed layers, lowest first. Callers that open the same, unchanged files share one index."""
        key = tuple(map(self._stamp, layer_ids))
        depth = len(key)
        with self._lock:
            while (stack := self._stacks.get(key[:depth])) is None and depth:
                depth -= 1
        stack = stack or Stack()
        for layer_id, stamp in zip(layer_ids[depth:], key[depth:], strict=True):
            stack = self._push(stack, layer_id, stamp)
        with self._lock:
            return self._stacks.setdefault(key, stack)

    def remote(self, layer_id: str) -> RemoteLayer | None:
        path = self._remote_path(layer_id)
        with self._reading(layer_id):
            return RemoteLayer.load(path) if path.exists() else None

    def check(self, layer_id: str, *, data: bool = False) -> bool:
        """Raises DamagedError unless it opens and, if asked, its data is right. Returns whether it has checksums."""
        if remote := self.remote(layer_id):
            return remote.has_checksum
        with self._reading(layer_id), self.path(layer_id).open("rb") as file:
            layer = SealedLayer.of_file(file.fileno())
            check_index(layer.index(), layer.info.virtual_bytes)
            if data:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # a sound cache may hide a bad disk
                layer.check_all()
            return bool(layer.checksums)

    def differing_ranges(self, one: Sequence[str], other: Sequence[str]) -> list[range]:
        """What is mapped by the layers above those that the two stacks share. Only their indexes are read."""
        shared = len(list(takewhile(lambda ids: ids[0] == ids[1], zip(one, other, strict=False))))
        ranges = []
        for ids in (one, other):
            indexes = [self._index_of(layer_id) for layer_id in ids[shared:]]
            ranges += [range(at, at + length) for index, _ in indexes for at, length, _ in index.mappings()]
            # A layer that is smaller than those below it cuts their data off, even if a later one is larger again.
            sizes = [size for _, size in indexes]
            ranges += [range(min(sizes), max(sizes))] if sizes else []
        return ranges

    def read_patch(self, layer_ids: Sequence[str], limit_bytes: int) -> MemoryPatch | None:
        """Of local layers. Over the limit, only their indexes are read."""
        stack, ranges, total = self.stack(layer_ids), [], 0
        for extent in stack.extents():
            ranges.append(extent)
            if (total := total + len(extent)) > limit_bytes:
                return None
        with _naming_damage(stack):
            return MemoryPatch(ranges, stack.read_extents())

    def _index_of(self, layer_id: str) -> tuple[Index, int]:
        if remote := self.remote(layer_id):
            return remote.contents.index, remote.contents.info.virtual_bytes
        with self._reading(layer_id), self.path(layer_id).open("rb") as file:
            layer = SealedLayer.of_file(file.fileno())
            return layer.index(), layer.info.virtual_bytes

    def _stamp(self, layer_id: str) -> _Stamp:
        try:
            return _Stamp.of(self._file(layer_id, "lsmt"))
        except FileNotFoundError:
            with self._reading(layer_id):
                return _Stamp.of(self._file(layer_id, "remote"))

    def _push(self, below: Stack, layer_id: str, stamp: _Stamp) -> Stack:
        with self._reading(layer_id):
            if remote := self.remote(layer_id):
                file = self._shared(
                    stamp, lambda: self._chunks.open(layer_id, remote) if self._chunks else LayerFile(-1)
                )
                return below.under(file, remote.contents.index, remote.contents.info.virtual_bytes)
            with open(stamp.path, "rb", buffering=0) as opened:
                layer = SealedLayer.of_file(opened.fileno())
                file = self._shared(stamp, lambda: LayerFile(os.dup(opened.fileno()), layer.checksums))
                return below.under(file, layer.index(), layer.info.virtual_bytes)

    def _shared(self, stamp: _Stamp, open_file: Callable[[], LayerFile]) -> LayerFile:
        with self._lock:
            file = self._files[stamp] = self._files.get(stamp) or open_file()
        file.path = stamp.path
        return file

    @contextmanager
    def _reading(self, layer_id: str) -> Iterator[None]:
        try:
            yield
            return
        except ValueError as error:
            problem = f"is damaged: {error}"
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
            problem = "is missing" if error.errno == errno.ENOENT else f"is damaged: {error.strerror}"
        stub = self._remote_path(layer_id)
        path = stub if stub.exists() else self.path(layer_id)
        raise DamagedError(f"layer {path} {problem}", hint=_HINT)

    def _remote_path(self, layer_id: str) -> Path:
        return self.path(layer_id).with_suffix(".remote")

    # Layers written in one go.

    def write_difference(
        self, layer_id: str, image: BinaryIO, parent_ids: Sequence[str], zeros: Sequence[range] = ()
    ) -> Layer:
        size = os.fstat(image.fileno()).st_size
        parents = self.stack(parent_ids)
        if size % BLOCK_BYTES or size < parents.size:
            raise InvalidError(f"an image of {size} bytes is not whole blocks, or is smaller than its parents")
        info = lsmt.LayerInfo(layer_id, parent_ids[-1] if parent_ids else lsmt.NO_PARENT, size)
        layer = self._write(info, lambda file: parents.write_difference(file, self.reserve_bytes, image, size, zeros))
        for path in parents.damaged_paths():
            log.error("layer %s is damaged; layer %s has whole copies of the blocks that it compared", path, layer_id)
        return layer

    def write_merged(self, layer_id: str, layer_ids: Sequence[str]) -> Layer:
        stack = self.stack(layer_ids)
        if remote := self.remote(layer_ids[0]):
            parent = remote.contents.info.parent_uuid
        else:
            with self.path(layer_ids[0]).open("rb") as lowest:
                parent = lsmt.decode_header(lowest.read(lsmt.HEADER_BYTES)).parent_uuid
        info = lsmt.LayerInfo(layer_id, parent, stack.size, "merged")
        return self._write(info, lambda file: self.copy_data(stack, file))

    def copy_data(self, stack: Stack, file: BinaryIO) -> Index:
        """Writes the data section of one layer that has all that the stack does. It is checked as it is read."""
        with _naming_damage(stack):
            return stack.write_merged(file, self.reserve_bytes)

    def write_imported(self, layer_id: str, info: lsmt.LayerInfo, index: Index, data: Iterable[bytes]) -> Layer:
        """Store a layer that was made elsewhere. `data` is what lies between its header and its index."""

        def write_data(file: BinaryIO) -> Index:
            offset = lsmt.HEADER_BYTES
            for piece in data:
                if piece != bytes(len(piece)):
                    _write_all(file.fileno(), piece, offset)
                offset += len(piece)
            file.truncate(offset)
            return index

        return self._write(replace(info, uuid=layer_id), write_data)

    def write_stub(self, layer_id: str, remote: RemoteLayer) -> Layer:
        path = self._remote_path(layer_id)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "wb") as file:
                file.write(remote.encode())
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            self.delete([layer_id])
            raise
        os.fsync(self._folder_fd)
        return Layer(layer_id, path.stat().st_blocks * 512, remote=True)

    def _write(self, info: lsmt.LayerInfo, write_data: Callable[[BinaryIO], Index]) -> Layer:
        with _SharedFile(self.path(info.uuid), "x+") as file:
            try:
                index = write_data(file)
                info = info.sealed(index.entries, index.data_end)
                return self._finish(file, info, sealed_layer.encode_tail(file.fileno(), info, index.entries))
            except BaseException:
                self.delete([info.uuid])
                raise

    def _finish(self, file: BinaryIO, info: lsmt.LayerInfo, tail: bytes) -> Layer:
        """Doing so again writes the same bytes, so a failed seal can be repeated."""
        fd, size = file.fileno(), info.index_offset + len(tail)
        _write_all(fd, tail, info.index_offset)
        _write_all(fd, sealed_layer.encode_header(info), 0)
        os.ftruncate(fd, size)
        os.fchmod(fd, 0o400)
        os.fsync(fd)
        os.fsync(self._folder_fd)
        return Layer(info.uuid, min(os.fstat(fd).st_blocks * 512, size))

    # Upper layers.

    def create_upper(self, size: int, parent_id: str) -> Upper:
        info = lsmt.LayerInfo(str(uuid.uuid4()), parent_id, size)
        try:
            paths = self._file(info.uuid, "lsmt"), *self._map_paths(info.uuid)
            data, live_map, saved_map = (_SharedFile(path, "x+") for path in paths)
            _write_all(data.fileno(), lsmt.encode_header(info), 0)
            return Upper(info, data, live_map, saved_map, self._folder_fd)
        except BaseException:
            self.delete([info.uuid])
            raise

    def open_upper(self, layer_id: str) -> Upper:
        """The layer has every acknowledged write; or, if the host has rebooted since, every flushed one."""
        live_map, saved_map = self._map_paths(layer_id)
        if not os.path.exists(live_map):
            shutil.copyfile(saved_map, live_map)
        data = _SharedFile(self.path(layer_id), "r+")
        info = lsmt.decode_header(data.read(lsmt.HEADER_BYTES))
        return Upper(info, data, _SharedFile(live_map, "r+"), _SharedFile(saved_map, "r+"), self._folder_fd)

    def switch(self, disk: Disk, remember: Callable[[Sequence[Upper]], None]) -> None:
        """Send the disk's writes to a new upper layer, once `remember` has recorded it."""
        if not disk.uppers[-1].is_empty():
            uppers = (*disk.uppers, self.create_upper(disk.size, disk.uppers[-1].info.uuid))
            remember(uppers)
            disk.set_layers(disk.sealed, uppers)

    def seal(self, upper: Upper) -> Layer:
        """Write the index and the checksums of a layer that has been switched away from. No data moves."""
        upper.flush()
        index = upper.index()
        info = upper.info.sealed(index.entries, index.data_end)
        with self._reading(info.uuid):
            self.path(info.uuid).stat()  # its descriptor would work even if it had been deleted
            upper.tail = upper.tail or sealed_layer.encode_tail(upper.data.fileno(), info, index.entries)
        return self._finish(upper.data, info, upper.tail)

    def salvage(self, upper_id: str) -> list[Layer]:
        """Seals an upper layer that nothing writes to any more, and those that were switched to after it."""
        infos = list(self._open_layers())
        followers, layers = {info.parent_uuid: info for info in infos}, []
        info = next((each for each in infos if each.uuid == upper_id), None)
        while info:
            with self._reading(info.uuid):
                upper = self.open_upper(info.uuid)
            if not upper.is_empty():
                layers.append(self.seal(upper))
            info = followers.get(info.uuid)
        for layer in layers:
            self.check(layer.id)
        return layers

    def _open_layers(self) -> Iterator[lsmt.LayerInfo]:
        """Those that have a map. After a power cut, one that was never flushed may lack its file or its header."""
        for layer_id in (name.removesuffix(".map") for name in os.listdir(self.folder) if name.endswith(".map")):
            with suppress(FileNotFoundError, ValueError), self.path(layer_id).open("rb") as file:
                yield lsmt.decode_header(file.read(lsmt.HEADER_BYTES))

    def delete_upper(self, layer_id: str) -> None:
        """One that has been sealed may be in a snapshot by now, so it is left to the agent's garbage collector."""
        self.delete_maps(layer_id)
        with suppress(FileNotFoundError, ValueError):  # the collector has been quicker, or the header is damaged
            if not self.is_sealed(layer_id):
                os.unlink(self._file(layer_id, "lsmt"))

    def is_sealed(self, layer_id: str) -> bool:
        # The header, not the trailer: an open layer ends in bytes that the guest chose.
        with open(self._file(layer_id, "lsmt"), "rb", buffering=0) as file:
            return lsmt.decode_header(file.read(lsmt.HEADER_BYTES)).index_offset > 0

    def delete_maps(self, layer_id: str) -> None:
        for path in self._map_paths(layer_id):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def _map_paths(self, layer_id: str) -> tuple[str, str]:
        return self._file(layer_id, "map", self._live_maps), self._file(layer_id, "map")


@contextmanager
def _naming_damage(stack: Stack) -> Iterator[None]:
    try:
        yield
        return
    except OSError as error:
        if error.errno != errno.EBADMSG or not (paths := stack.damaged_paths()):
            raise
    raise DamagedError(f"layer {min(paths)} is damaged: a block is not what was written", hint=_HINT)


@functools.lru_cache(1024)
def _canonical(layer_id: str) -> str:
    """Raises ValueError for what is no UUID, and so could lead out of the folder."""
    return str(uuid.UUID(layer_id))


def _write_all(fd: int, data: bytes, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written
