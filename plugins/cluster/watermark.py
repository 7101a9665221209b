"""The latest revision of etcd that this node has seen. This is a stored format."""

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
    """It stays refused, however far other writers then take it."""


class Watermark:
    """An etcd that is restored from a backup would have nodes give up all that they have gained since."""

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

    def rise(self, cluster_id: str, revision: int) -> None:
        self._mark = _Mark(cluster_id=cluster_id, revision=revision)

    def save(self) -> None:
        """It runs in a thread, while the mark may rise."""
        if (mark := self._mark) != self._saved:
            with suppress(OSError):  # a full disk must not cost the node its lease
                write_whole(self._path, mark.model_dump_json(), durable=False)
                self._saved = mark
