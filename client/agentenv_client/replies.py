"""What the agent answers on the routes that the E2B SDK lacks. Fields that a later agent adds are ignored."""

import base64
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Ending:
    sandbox_id: str
    reason: str
    host_fault: bool
    """Go by this, rather than by the reason."""
    detail: str
    io_error: str | None
    metadata: dict[str, str]
    ended_at: datetime
    cpu_seconds: float | None
    peak_memory_bytes: int | None

    @classmethod
    def of(cls, reply: Any) -> Self:
        return cls(
            sandbox_id=reply["sandboxID"],
            reason=reply["reason"],
            host_fault=reply["hostFault"],
            detail=reply["detail"],
            io_error=reply.get("ioError"),
            metadata=reply["metadata"],
            ended_at=datetime.fromisoformat(reply["endedAt"]),
            cpu_seconds=reply.get("cpuSeconds"),
            peak_memory_bytes=reply.get("peakMemoryBytes"),
        )


@dataclass(frozen=True)
class Change:
    path: str
    """Bytes that are not UTF-8 are surrogates, as in `os.fsdecode`."""
    kind: Literal["added", "modified", "deleted"]

    @classmethod
    def of(cls, reply: Any) -> Self:
        return cls(_path_in(reply), reply["kind"])


@dataclass(frozen=True)
class DiskEntry:
    path: str
    type: Literal["file", "directory", "symlink", "fifo", "socket", "character", "block"]
    size: int
    mode: int
    uid: int
    gid: int
    target: str | None
    """Of a symlink."""

    @classmethod
    def of(cls, reply: Any) -> Self:
        owner = reply["uid"], reply["gid"]
        return cls(_path_in(reply), reply["type"], reply["size"], reply["mode"], *owner, reply.get("target"))


@dataclass(frozen=True)
class GroupReport:
    done: list[str]
    unchanged: list[str]
    """The ids of those that already were as the call would leave them."""
    failed: dict[str, Exception]
    unanswered_nodes: dict[str, str]
    """With the reason. Their sandboxes were left out."""

    @property
    def complete(self) -> bool:
        return not (self.failed or self.unanswered_nodes)


def _path_in(reply: Any) -> str:
    exact = reply.get("pathBase64")
    return base64.b64decode(exact).decode(errors="surrogateescape") if exact else str(reply["path"])
