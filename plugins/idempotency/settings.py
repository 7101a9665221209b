"""The table [idempotency]."""

from pydantic import Field

from agentenv_host.plugin.host import Settings


class IdempotencySettings(Settings):
    table = "idempotency"
    live = True
    kept_s: int = Field(default=3600, ge=1, le=30 * 86400)
    max_keys: int = Field(default=1_000_000, ge=1)
