"""The `[ext4]` table."""

from pydantic import Field

from agentenv_host.plugin.host import Settings


class Ext4Settings(Settings):
    """Limits on the unpacking of one layer or upload, and on one reading of a guest's disk."""

    table = "ext4"
    timeout_s: float = Field(default=3600, gt=0, le=1e6)
    """For unpacking. Time spent waiting for its download does not count."""
    memory_mib: int = Field(default=4096, ge=128, le=1 << 30)
    """Of address space."""
    read_processor_s: float = Field(default=120, gt=0, le=1e6)
    max_paths: int = Field(default=200_000, ge=1)
    """In a list of changes or entries, and among the changes that are brought to a grader."""
    max_answer_mib: int = Field(default=4096, ge=1, le=1 << 30)
    """For those changes, whose data grows by a third in base64."""
