"""Clients of agentenv-host. They need only the E2B SDK, and nothing of the host's own package."""

from agentenv_client.creation import Drive
from agentenv_client.errors import AgentenvError, PlatformError, RefusedError, RolloutError
from agentenv_client.replies import Change, DiskEntry, Ending, GroupReport
from agentenv_client.sandbox import AsyncSandbox, Sandbox

__all__ = [
    "AgentenvError",
    "AsyncSandbox",
    "Change",
    "DiskEntry",
    "Drive",
    "Ending",
    "GroupReport",
    "PlatformError",
    "RefusedError",
    "RolloutError",
    "Sandbox",
]
