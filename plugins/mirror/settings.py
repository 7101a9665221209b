"""The table [mirror]."""

from pydantic import Field

from agentenv_host.plugin.host import Settings


class MirrorSettings(Settings):
    table = "mirror"
    enabled: bool = True
    port: int = Field(default=7481, ge=1, le=65535)
    bind: str | None = Field(default=None, min_length=1)
    """The address to listen on, if it is not the one by which the other nodes reach this one."""
    timeout_s: float = Field(default=2, gt=0)
    """Of one request to a peer."""
    patience_s: float = Field(default=10, gt=0)
    """The longest that one fetch spends on peers, which may themselves be waiting for the origin."""
