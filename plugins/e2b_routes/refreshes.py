"""The route by which a client keeps a sandbox alive."""

from dataclasses import dataclass

from pydantic import Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.operations import Body, Call, operation
from agentenv_host.plugin.sandbox_api import Sandboxes

LEAST_S = 15


class Refresh(Body):
    duration: int | None = Field(default=None, ge=0, le=3600)


@dataclass(frozen=True)
class RefreshRoutes:
    _sandboxes: Sandboxes

    @operation("POST", "/sandboxes/{id}/refreshes", status=204, access=Access.TEAM)
    async def refresh(self, call: Call, body: Refresh) -> None:
        """Let a sandbox run for at least that many more seconds, and at least 15."""
        await self._sandboxes.extend(call.id, max(body.duration or 0, LEAST_S))
