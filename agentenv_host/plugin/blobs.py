"""Blobs: immutable bytes kept somewhere else, such as the layers of an image in a registry."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from agentenv_host.plugin.errors import HostError, SourceError

READERS = "agentenv.blobs"
"""The entry point group of the functions that turn a `BlobAddress` into a `Blob`.

It is not a hook, so that a daemon can open a blob without loading every plugin.
"""


@dataclass(frozen=True)
class BlobAddress:
    """What another process, at any later time, needs to read a blob. It is stored, and may hold a password."""

    reader: str
    """A name in the READERS group."""
    server: str
    """Blobs with the same server and digest are taken to be the same."""
    location: dict[str, Any]
    """Plain JSON values, which only the reader understands."""
    digest: str
    size: int

    def open(self) -> "Blob":
        for reader in entry_points(group=READERS, name=self.reader):
            blob: Blob = reader.load()(self)
            return blob
        raise HostError(f"no plugin reads blobs from {self.reader!r}", hint="install the one that pulled the image")


class Blob(ABC):
    """Its methods block, may be called from any thread, and raise SourceError once retries have failed."""

    digest: str
    """Such as "sha256:" and 64 hex digits."""
    size: int
    address: BlobAddress | None = None
    """None if it cannot be reached later."""
    index_digest: str | None = None
    """Made by `export_layer` and carried by an image's manifest, so that `import_layer` can have ranges checked."""

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Exactly that range, which the digest cannot vouch for."""

    @abstractmethod
    def unchecked_chunks(self) -> Iterator[bytes]:
        """All `size` bytes, in order."""

    def read_trace(self) -> str | None:
        """Which parts earlier readers needed, on any host. Untrusted. Empty if unwritten, None if none can be kept."""
        return None

    def write_trace(self, trace: str) -> None:
        """Replaces what `read_trace` gives. Never called if that gives None."""
        raise SourceError(f"the blob {self.digest} can have no trace")

    def chunks(self) -> Iterator[bytes]:
        """All of it. After the last chunk comes an error if the digest is wrong."""
        found = hashlib.new(algorithm := self.digest.partition(":")[0])
        for chunk in self.unchecked_chunks():
            found.update(chunk)
            yield chunk
        if (actual := f"{algorithm}:{found.hexdigest()}") != self.digest:
            raise SourceError(
                f"the blob {self.digest} has the wrong digest, {actual}", hint="its copy there is damaged"
            )


class FileBlob(Blob):
    """A stretch of a file, which the caller keeps open."""

    _CHUNK_BYTES = 1 << 20

    def __init__(self, fd: int, start: int, size: int, digest: str) -> None:
        self._fd = fd
        self._start = start
        self.size = size
        self.digest = digest

    def read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._fd, length, self._start + offset) if offset + length <= self.size else b""
        if len(data) != length:
            raise SourceError(f"the blob {self.digest} is cut short")
        return data

    def unchecked_chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, self._CHUNK_BYTES):
            yield self.read(offset, min(self._CHUNK_BYTES, self.size - offset))
