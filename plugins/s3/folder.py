"""A snapshot store in a folder that every node has mounted. The block server loads this module."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from agentenv_host.plugin.blobs import Blob, BlobAddress, FileBlob
from agentenv_host.plugin.errors import SourceError, UnavailableError, host_failure
from agentenv_host.plugin.files import sync
from agentenv_host.plugin.provider import Check
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.threads import in_own_thread

READ_RETRIES = 3
RETRY_S = 0.5

_CHUNK_BYTES = 4 << 20
_DRAFTS = "drafts"
_ABANDONED_AFTER_S = 86400
"""A temporary file that has not been written to for this long was left by a node that died."""
_MOVE_TRIES = 100


class FolderStore(SnapshotStore):
    name = "folder"

    def __init__(self, root: Path) -> None:
        self._root = root
        self.location = str(root)

    def checks(self) -> Sequence[Check]:
        return [Check(f"the folder {self._root}", self._root.is_dir(), "mount it, or correct folder.path")]

    async def start(self) -> None:
        with host_failure(f"use {self._root} as the snapshot store"):
            await in_own_thread(self._prepare_drafts)

    def _prepare_drafts(self) -> None:
        (self._root / _DRAFTS).mkdir(mode=0o700, exist_ok=True)
        for draft in (self._root / _DRAFTS).iterdir():
            with suppress(FileNotFoundError):  # its node has just finished it
                if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                    draft.unlink()

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        draft, path = self._root / _DRAFTS / str(uuid.uuid4()), self._root / key
        with self._store_errors():
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
                _move(draft, path)
            finally:
                draft.unlink(missing_ok=True)
            for folder in Path(key).parents:
                with suppress(FileNotFoundError):  # another node has deleted the key since, and its folder with it
                    sync(self._root / folder)

    def get(self, key: str) -> bytes | None:
        with self._store_errors(), suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def has(self, key: str) -> bool:
        with self._store_errors():
            return (self._root / key).exists()

    def keys(self, folder: str) -> list[str]:
        def raise_unless_missing(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._store_errors():
            walk = os.walk(self._root / folder, onerror=raise_unless_missing)
            return [str(Path(parent, name).relative_to(self._root)) for parent, _, names in walk for name in names]

    def delete(self, key: str) -> None:
        with self._store_errors():
            (self._root / key).unlink(missing_ok=True)
        with suppress(OSError):
            (self._root / key).parent.rmdir()

    def blob(self, key: str, digest: str, size: int) -> Blob:
        return _StoredFile(BlobAddress("folder", str(self._root), {"path": str(self._root / key)}, digest, size))

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        """Turns OSError into UnavailableError. Fails if the folder is not mounted, rather than look empty."""
        try:
            (self._root / _DRAFTS).stat()
            yield
        except OSError as error:
            raise UnavailableError(f"the snapshot store in {self._root} failed: {error.strerror}") from error


class _StoredFile(Blob):
    """Opened for each attempt at a read, since a network filesystem's handles go stale."""

    def __init__(self, address: BlobAddress) -> None:
        self.address, self.digest, self.size = address, address.digest, address.size
        self._path = address.location["path"]

    def read(self, offset: int, length: int) -> bytes:
        retries_left = READ_RETRIES
        while True:
            try:
                with open(self._path, "rb") as file:
                    return FileBlob(file.fileno(), 0, self.size, self.digest).read(offset, length)
            except OSError as error:
                if not retries_left or isinstance(error, FileNotFoundError):
                    raise SourceError(f"cannot read {self._path}: {error.strerror}") from error
            retries_left -= 1
            time.sleep(RETRY_S)

    def unchecked_chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            yield self.read(offset, min(_CHUNK_BYTES, self.size - offset))


def open_blob(address: BlobAddress) -> Blob:
    return _StoredFile(address)


def _move(draft: Path, path: Path) -> None:
    """Renames with retries: other nodes remove empty folders, so the parent of `path` can vanish at any moment."""
    for tries_left in reversed(range(_MOVE_TRIES)):
        with suppress(FileExistsError, FileNotFoundError):
            path.parent.mkdir(mode=0o700, parents=True)
        try:
            draft.replace(path)
            return
        except FileNotFoundError:
            if not tries_left:
                raise
