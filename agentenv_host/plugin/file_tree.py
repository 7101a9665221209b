"""The files of one filesystem, as a client reads and changes them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass

from pydantic import Field

from agentenv_host.plugin.filesystem_reader import Entry


class Status(Entry):
    atime_ns: int = Field(default=0, gt=-(1 << 64), lt=1 << 64)
    ctime_ns: int = Field(default=0, gt=-(1 << 64), lt=1 << 64)


@dataclass(frozen=True)
class Attributes:
    """None leaves one as it is. What is new needs all three."""

    uid: int | None = None
    gid: int | None = None
    mode: int | None = None


class FileTree(ABC):
    """Paths are absolute and normalised. Links are followed as in a chroot, but `status` and `remove` take a last one
    for itself. A missing path or parent raises NotFoundError, and a path that is taken ConflictError.

    `force` makes missing parents, which get the same owner and the mode 0777.
    """

    @abstractmethod
    async def status(self, path: str) -> Status: ...

    @abstractmethod
    async def entries(self, path: str, depth: int) -> list[Status]:
        """Of a directory, and of those under it down to `depth`, in any order."""

    @abstractmethod
    def read(self, path: str) -> AsyncGenerator[bytes]: ...

    @abstractmethod
    async def write(self, path: str, chunks: AsyncIterable[bytes], attributes: Attributes, *, force: bool) -> Status:
        """`force` also replaces a file."""

    @abstractmethod
    async def make_directory(self, path: str, attributes: Attributes, *, force: bool) -> Status:
        """`force` also accepts one that exists, and leaves that as it is."""

    @abstractmethod
    async def change(self, path: str, attributes: Attributes) -> Status: ...

    @abstractmethod
    async def remove(self, path: str) -> None:
        """With all that is under it."""
