"""The `[volumes]` table."""

from pydantic import Field

from agentenv_host.plugin.host import Settings


class VolumeSettings(Settings):
    table = "volumes"
    live = True
    size_gib: int = Field(default=64, ge=1, le=1024)
    """Of an empty volume whose create names no size."""
