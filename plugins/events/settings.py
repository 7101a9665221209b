"""The table [events]."""

from ipaddress import IPv4Network, IPv6Network

from pydantic import Field, SecretStr

from agentenv_host.plugin.host import Settings


class EventSettings(Settings):
    table = "events"
    live = True
    fixed = "allowed_ranges", "key"
    kept_s: int = Field(default=7 * 86400, ge=1, le=366 * 86400)
    max_mib: int = Field(default=256, ge=1)
    """For each team, so that a busy one pushes out only its own events."""
    max_webhooks: int = Field(default=16, ge=0)
    """For each team."""
    allowed_ranges: tuple[IPv4Network | IPv6Network, ...] = ()
    """Where webhooks may point besides the public internet."""
    key: SecretStr | None = Field(default=None, min_length=32)
    """Encrypts a cluster's webhooks in its snapshot store."""
