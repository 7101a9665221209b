"""The highest etcd revision that this node has seen. This is a stored format."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.files import write_whole


class _Mark(BaseModel):
    format: Literal[1] = 1
    cluster_id: str
    revision: int
    went_back: bool = False
    """Once set, this etcd stays refused, even after its revision passes the mark again."""


class Watermark:
    """Detects an etcd restored from a backup, which would make nodes drop every sandbox they have gained since."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = self._mark = _Mark(cluster_id="", revision=0)
        with suppress(FileNotFoundError, ValidationError):  # it is not written durably
            self._mark = _Mark.model_validate_json(path.read_bytes())

    async def check(self, cluster_id: str, read_revision: Callable[[], Awaitable[int]]) -> None:
        """Against the mark from before the read, which may advance meanwhile. The verdict lasts, so it reads twice."""
        if (mark := self._mark).cluster_id != cluster_id:
            return
        if mark.went_back or (await read_revision() < mark.revision and await read_revision() < mark.revision):
            self._mark = self._mark.model_copy(update={"went_back": True})
            self.save()
            raise ConflictError(
                f"etcd has gone back to before revision {self._mark.revision}",
                hint="start it empty, or change cluster.name on all nodes; they then fill it from their own records",
            )

    def advance(self, cluster_id: str, revision: int) -> None:
        if cluster_id != self._mark.cluster_id or (revision > self._mark.revision and not self._mark.went_back):
            self._mark = _Mark(cluster_id=cluster_id, revision=revision)

    def save(self) -> None:
        """Runs in a thread, so the mark may advance meanwhile."""
        if (mark := self._mark) != self._saved:
            with suppress(OSError):  # a full disk must not cost the node its lease
                write_whole(self._path, mark.model_dump_json(), durable=False)
                self._saved = mark
