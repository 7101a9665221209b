"""What is stored about a volume, and the rule of one writer or many readers. This is a stored format. No I/O."""

import hashlib
import re
import secrets
import time
from typing import Any, Literal

from pydantic import Field

from agentenv_host.plugin.errors import ConflictError, NotFoundError
from agentenv_host.plugin.stored import Stored

MAX_NAME_CHARACTERS = 128
_ID = re.compile(r"[0-9a-f]{32}")


class Fallback(Stored):
    """In a cluster, for as long as a volume's version may be on one node alone."""

    node: str
    version: str
    """An earlier one, which is in the snapshot store."""


class Volume(Stored):
    format: Literal[1] = 1
    id: str
    team: str
    name: str
    token: str = Field(default_factory=lambda: secrets.token_hex(32), repr=False)
    created_at: float = Field(default_factory=time.time)
    source_id: str | None = None
    """The volume that it is a copy of."""
    size_mib: int
    image_layers: int
    """How many of its lowest layers it started with. Others share those, so compaction leaves them alone."""
    version: str
    """The snapshot that holds its disk, by its id on the node that made it."""
    fallback: Fallback | None = None
    is_clean: bool = False
    """Its journal is known to be empty."""
    writer: str | None = None
    readers: tuple[str, ...] = ()
    generation: int = 0
    """Rises with each change of this record."""

    def changed(self, **fields: Any) -> "Volume":
        return self.model_copy(update=fields)

    def copy_named(self, name: str) -> "Volume":
        contents = self.model_dump(include={"team", "size_mib", "image_layers", "version", "is_clean"})
        return Volume(id=new_id(self.team, name), name=name, source_id=self.id, **contents)

    def check_unmounted(self) -> None:
        self._check_no_writer()
        if self.readers:
            others = f" and {len(self.readers) - 1} more" if len(self.readers) > 1 else ""
            message = f"the volume {self.name} is mounted read-only by sandbox {self.readers[0]}{others}"
            raise ConflictError(message, hint="kill its readers first, or write to a copy of it")

    def mounted_by(self, sandbox_id: str, *, read_only: bool) -> "Volume":
        if not read_only:
            self.check_unmounted()
            return self.changed(writer=sandbox_id)
        self._check_no_writer()
        return self if sandbox_id in self.readers else self.changed(readers=(*self.readers, sandbox_id))

    def released_by(self, sandbox_id: str) -> "Volume":
        readers = tuple(each for each in self.readers if each != sandbox_id)
        return self.changed(writer=None if self.writer == sandbox_id else self.writer, readers=readers)

    def _check_no_writer(self) -> None:
        if self.writer:
            message = f"the volume {self.name} is mounted for writing by sandbox {self.writer}"
            raise ConflictError(message, hint="kill that first, or use a copy of the volume")


def folder_of(team: str) -> str:
    return _digest(team)[:8]


def key_of_name(team: str, name: str) -> str:
    return f"{folder_of(team)}/{_digest(f'{team}/{name}')[:16]}"


def new_id(team: str, name: str) -> str:
    """An id begins with the key of its name. So one record serves both lookups, and one write claims a name."""
    return key_of_name(team, name).replace("/", "") + secrets.token_hex(4)


def key_of_id(volume_id: str) -> str:
    if not _ID.fullmatch(volume_id):
        raise not_found(volume_id)
    return f"{volume_id[:8]}/{volume_id[8:24]}"


def not_found(volume_id: str) -> NotFoundError:
    return NotFoundError(f"volume {volume_id[:64]!r} was not found")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
