"""What the agent tells the reader, as JSON on its standard input. Paths in a filesystem are in hex."""

from typing import Literal, TypedDict

Task = Literal["replay", "index", "changes", "patch", "entries", "read"]


class Job(TypedDict):
    task: Task
    disks: list[str]
    """One; or the old, the new and the old one's index."""
    paths: list[str]
    ranges: list[tuple[int, int]]
    """Of bytes: those to read, or those in which the disks may differ."""
    max_records: int
    output_bytes: int
    memory_bytes: int
    processor_s: int
