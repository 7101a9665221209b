"""What the agent tells the unpacker, as JSON in its one argument."""

from typing import TypedDict

OUT_OF_MEMORY = 3
"""The exit status of the unpacker or the reader, since it may have too little left to print anything."""


class Job(TypedDict):
    disk: str
    folder: str | None
    """Where a plain tar goes. Without one, the tar is a layer."""
    algorithm: str
    limit_bytes: int
    """Of the uncompressed tar."""
    memory_bytes: int
    processor_s: int
