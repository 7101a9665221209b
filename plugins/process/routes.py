"""The routes that give the status and the output of a sandbox's own process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.plugin.startup import Envd
from agentenv_plugins.process.guest import Count, GuestProcess, ProcessOutput, ProcessStatus, Until

MAX_WAIT_S = 3600
_Wait = Annotated[int, Field(ge=0, le=MAX_WAIT_S)]


class StatusQuery(BaseModel):
    wait: _Wait = 0
    until: Until = "exit"


class OutputQuery(BaseModel):
    wait: _Wait = 0
    offset: Count = 0


@dataclass(frozen=True)
class ProcessRoutes:
    envd_of: Callable[[str], Envd]
    timeout_scale: float

    @operation("GET", "/sandboxes/{id}/process", status=200, access=Access.TEAM)
    async def status(self, call: Call, query: StatusQuery) -> ProcessStatus:
        """Describe the image's own process, after waiting up to `wait` seconds until it is ready or has exited."""
        return await GuestProcess(self.envd_of(call.id), self.timeout_scale).status(query.until, query.wait)

    @operation("GET", "/sandboxes/{id}/process/output", status=200, access=Access.TEAM)
    async def output(self, call: Call, query: OutputQuery) -> ProcessOutput:
        """Read its output from `offset`, after waiting up to `wait` seconds for there to be some."""
        return await GuestProcess(self.envd_of(call.id), self.timeout_scale).output(query.offset, query.wait)
