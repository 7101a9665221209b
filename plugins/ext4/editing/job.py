"""What the agent tells the editor, as JSON in its one argument."""

from typing import Literal, TypedDict

Action = Literal["status", "entries", "read", "write", "make_directory", "change", "remove"]


class Job(TypedDict):
    action: Action
    disk: str
    path: str
    depth: int
    force: bool
    uid: int | None
    gid: int | None
    mode: int | None
    max_records: int
    memory_bytes: int
    processor_s: int
