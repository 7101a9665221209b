"""The highest etcd revision that this node has seen. This is a stored format."""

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

    def check(self, cluster_id: str, revision: int) -> None:
        if cluster_id == self._mark.cluster_id and (self._mark.went_back or revision < self._mark.revision):
            self._mark = self._mark.model_copy(update={"went_back": True})
            self.save()
            raise ConflictError(
                f"etcd has gone back to before revision {self._mark.revision}",
                hint="start it empty, or change cluster.name on all nodes; they then fill it from their own records",
            )

    def advance(self, cluster_id: str, revision: int) -> None:
        self._mark = _Mark(cluster_id=cluster_id, revision=revision)

    def save(self) -> None:
        """Runs in a thread, so the mark may advance meanwhile."""
        if (mark := self._mark) != self._saved:
            with suppress(OSError):  # a full disk must not cost the node its lease
                write_whole(self._path, mark.model_dump_json(), durable=False)
                self._saved = mark
