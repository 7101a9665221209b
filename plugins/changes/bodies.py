"""The queries, bodies and replies of the plugin's routes."""

import base64
import posixpath
import stat
from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from agentenv_host.plugin.filesystem_reader import Change, Entry
from agentenv_host.plugin.operations import Body, Name, Reply, Text, moment

MAX_READ_BYTES = 64 << 20
MAX_PATHS = 256
MAX_PATH_BYTES = 4095

_Type = Literal["file", "directory", "symlink", "fifo", "socket", "character", "block"]
_TYPES: dict[int, _Type] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
    stat.S_IFCHR: "character",
    stat.S_IFBLK: "block",
}


def _checked(path: bytes) -> bytes:
    if not path.startswith(b"/") or b"\0" in path or len(path) > MAX_PATH_BYTES:
        raise ValueError(f"a path must be absolute, without NUL, and of at most {MAX_PATH_BYTES} bytes")
    return path


def _named(path: str) -> str:
    if "*" in path:  # it would match nothing, and every rollout would fail its tests
        raise ValueError("a path cannot be a pattern; name the folder")
    _checked(path.encode())
    return "/" + posixpath.normpath(path).lstrip("/")


class PathQuery(BaseModel):
    path: str | None = None
    path_base64: str | None = Field(default=None, alias="pathBase64")

    @model_validator(mode="after")
    def _is_one_path(self) -> Self:
        if self.path and self.path_base64:
            raise ValueError("give either path or pathBase64")
        self.exact_path()
        return self

    def exact_path(self) -> bytes:
        if self.path_base64:
            return _checked(base64.b64decode(self.path_base64, b"-_", validate=True))
        return _checked((self.path or "/").encode())


class ChangesQuery(PathQuery):
    since: Name | None = None


class FileQuery(PathQuery):
    offset: int = Field(default=0, ge=0, lt=1 << 53)
    length: int | None = Field(default=None, ge=0, le=MAX_READ_BYTES)


class Grade(Body):
    """All other fields are those of a create."""

    model_config = ConfigDict(extra="allow")
    paths: Annotated[list[Annotated[str, AfterValidator(_named)]], Field(min_length=1, max_length=MAX_PATHS)] | None = (
        None
    )
    mount_path: Annotated[Text, Field(min_length=1)] | None = None
    template_id: Name | None = Field(default=None, alias="templateID")
    attached_drives: list[Any] | None = None

    @model_validator(mode="after")
    def _names_one_way(self) -> Self:
        if bool(self.paths) == bool(self.mount_path):
            raise ValueError("give either paths, to copy those, or mountPath, to attach the whole disk there")
        return self

    def names(self, path: str) -> bool:
        """Whether that is one of its paths, or is under one."""
        return any(PurePosixPath(path).is_relative_to(each) for each in self.paths or ())


class _AtPath(Reply):
    path: str
    path_base64: str | None = None
    """Only if the path is not UTF-8."""


def _spelling(path: bytes) -> dict[str, Any]:
    text = path.decode(errors="replace")
    return {"path": text} | ({} if text.encode() == path else {"path_base64": base64.b64encode(path).decode()})


class FileChange(_AtPath):
    kind: Literal["added", "modified", "deleted"]

    @classmethod
    def of(cls, change: Change) -> Self:
        return cls(**_spelling(change.path), kind=change.kind)


class DiskEntry(_AtPath):
    name: str
    type: _Type
    size: int
    mode: int
    uid: int
    gid: int
    modified_time: datetime
    target: str | None = None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        names = _spelling(entry.path) | ({"target": entry.target.decode(errors="replace")} if entry.target else {})
        return cls(
            **names,
            name=posixpath.basename(names["path"]),
            type=_TYPES[stat.S_IFMT(entry.mode)],
            size=entry.size,
            mode=stat.S_IMODE(entry.mode),
            uid=entry.uid,
            gid=entry.gid,
            modified_time=moment(entry.mtime_ns / 10**9),
        )
