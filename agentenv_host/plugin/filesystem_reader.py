"""What a filesystem provider offers for reading a disk that a guest wrote, without mounting it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentenv_host.plugin.errors import WorkloadError

MAX_LINE_BYTES = 2 << 20


class DiskRecord(BaseModel):
    """One line of JSON, with its bytes in base64."""

    model_config = ConfigDict(frozen=True, val_json_bytes="base64", ser_json_bytes="base64")
    path: bytes
    """Absolute."""

    @classmethod
    def read_lines(cls, file: BinaryIO) -> Iterator[Self]:
        while line := file.readline(MAX_LINE_BYTES):
            try:
                yield cls.model_validate_json(line)
            except ValidationError:
                raise WorkloadError("its filesystem has made the reader answer nonsense") from None


class Entry(DiskRecord):
    mode: int = Field(default=0, ge=0, lt=1 << 16)
    """With the type, as in `stat`."""
    uid: int = 0
    gid: int = 0
    size: int = 0
    mtime_ns: int = Field(default=0, gt=-(1 << 64), lt=1 << 64)
    target: bytes = b""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    content: bytes | None = None
    """Of a regular file of up to 512 KiB that is watched by its own path. A listing has neither this nor `xattrs`."""


class Change(DiskRecord):
    kind: Literal["added", "modified", "deleted"]
    watched: bytes | None = None
    """Which of the watched paths leads to it. Only then does it have its two entries."""
    old: Entry | None = None
    new: Entry | None = None


class PatchStep(Entry):
    """`make` replaces whatever is there, unless both are directories. `finish` sets the size and all else."""

    action: Literal["remove", "make", "link", "write", "finish"]
    device: int = 0
    offset: int = 0
    data: bytes = b""
    """What to write, or what a link of either kind leads to."""


@dataclass(frozen=True)
class DiskPair:
    old: Path
    new: Path
    index: Path
    """Of the old one."""
    ranges: Sequence[range]
    """Of bytes. Outside them the two are the same."""


class FilesystemReader(ABC):
    """A filesystem that is corrupt or past a limit raises WorkloadError, and one that needs `replay_journal` raises
    UnreplayedError. An `output` is an empty file, and is left at its start.
    """

    index_format: str

    @abstractmethod
    async def replay_journal(self, disk: Path, output: BinaryIO) -> None:
        """Writes a sparse image of the blocks that a mount would replace, or nothing."""

    @abstractmethod
    async def write_index(self, disk: Path, output: BinaryIO) -> None:
        """It has whole blocks, so it can be stored as a layer."""

    @abstractmethod
    async def entries(self, disk: Path, path: bytes) -> list[Entry]:
        """Those of a directory, or the one of anything else."""

    @abstractmethod
    async def read(self, disk: Path, path: bytes, offset: int, length: int) -> bytes: ...

    @abstractmethod
    async def changes(self, pair: DiskPair, root: bytes, watched: Sequence[bytes]) -> list[Change]:
        """At and under `root`. A watched path that ends in `/*` stands for the entries of a directory."""

    @abstractmethod
    async def write_patch(self, pair: DiskPair, roots: Sequence[bytes], output: BinaryIO) -> None:
        """Writes the `PatchStep`s that make those paths of the old filesystem as in the new. No link is followed."""
