"""The filesystem provider: makes guests' filesystems and writes tars into them, without mounting anything."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.file_tree import FileTree
from agentenv_host.plugin.filesystem_reader import FilesystemReader
from agentenv_host.plugin.provider import Provider


class Filesystem(Provider, ABC):
    name: str
    """Also the filesystem's type, which the guest must be able to mount."""
    version: int
    """Rises when the same tars would give another tree, so that converted layers are not reused."""

    @abstractmethod
    def make_image(self, path: Path, size_bytes: int, tar: IO[bytes] | None = None) -> None:
        """Make `path` a sparse image, empty or with the files of a trusted, uncompressed tar. It blocks."""

    @abstractmethod
    def make_read_only_image(self, path: Path, tar: IO[bytes]) -> None:
        """The same for a seekable tar, in an image with no room to spare."""

    @abstractmethod
    async def apply_tar(
        self, disk: Path, chunks: Iterable[bytes], *, limit_bytes: int, folder: str | None, algorithm: str
    ) -> str:
        """Add an untrusted tar, perhaps compressed. Returns the digest of its uncompressed bytes.

        Without `folder` it is a layer of an OCI image, which may have whiteouts and lack its end marker: the caller
        checks the digest. Reading `chunks` may block. A bad tar, or one over the limit, raises InvalidError, and the
        disk must then be thrown away.
        """

    def reader(self, scratch: Path) -> FilesystemReader:
        """For the disks that guests have written. It may make nameless files in the folder `scratch`."""
        raise ConflictError(f"the {self.name} filesystem provider cannot read a guest's disk")

    def files(self, disk: Path) -> FileTree:
        """Of a writable disk that a guest may have written. Each call first replays its journal, in place.

        After a failure the disk must be thrown away.
        """
        raise ConflictError(f"the {self.name} filesystem provider cannot edit a guest's disk")
