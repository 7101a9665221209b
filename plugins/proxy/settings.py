"""The [proxy] table."""

import os

from pydantic import Field

from agentenv_host.plugin.host import Settings

MOST_WORKERS_BY_DEFAULT = 8


class ProxySettings(Settings):
    table = "proxy"
    workers: int = Field(default=min(os.cpu_count() or 1, MOST_WORKERS_BY_DEFAULT), ge=0, le=256)
    """The most processes that carry guests' traffic. With none, the agent carries it."""
