"""A sandbox's log: its console, and the changes of its state."""

import json
from dataclasses import dataclass
from datetime import datetime

from pydantic import BaseModel, Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.log_pages import Level, LogEntry, LogQuery
from agentenv_host.plugin.operations import Call, Reply, moment, operation
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_host.plugin.sandboxes import Transition

_AT_REST = "running", "paused", "hibernated", "gone"


class SandboxLogEntry(LogEntry):
    fields: dict[str, str]


class SandboxLogLine(Reply):
    timestamp: datetime
    line: str
    """A JSON object with a `level` and a `logger`, which E2B's CLI parses."""


class Logs(Reply):
    logs: list[SandboxLogEntry]


class FirstLogs(Reply):
    logs: list[SandboxLogLine]
    log_entries: list[SandboxLogEntry]


class Search(LogQuery):
    search: str = Field(default="", max_length=256)


class FirstQuery(BaseModel):
    start: int | None = Field(default=None, ge=0)
    limit: int = Field(default=1000, ge=0, le=1000)


@dataclass(frozen=True)
class LogRoutes:
    _sandboxes: Sandboxes

    @operation("GET", "/v2/sandboxes/{id}/logs", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: Search) -> Logs:
        """List a sandbox's console lines and changes of state."""
        return Logs(logs=query.page(each for each in await self._entries(call.id) if query.search in each.message))

    @operation("GET", "/sandboxes/{id}/logs", status=200, access=Access.TEAM)
    async def since(self, call: Call, query: FirstQuery) -> FirstLogs:
        """The same in the older form, from `start` on."""
        page = LogQuery(cursor=query.start, limit=query.limit).page(await self._entries(call.id))
        lines = [
            SandboxLogLine(
                timestamp=each.timestamp, line=json.dumps({"level": each.level, "message": each.message, **each.fields})
            )
            for each in page
        ]
        return FirstLogs(logs=lines, log_entries=page)

    async def _entries(self, sandbox_id: str) -> list[SandboxLogEntry]:
        console = [
            SandboxLogEntry(timestamp=moment(line.at), level="info", message=line.text, fields={"logger": "console"})
            for line in await self._sandboxes.console(sandbox_id)
        ]
        changes = map(_entry_of, await self._sandboxes.transitions(sandbox_id))
        return sorted([*console, *changes], key=lambda each: each.timestamp)


def _entry_of(transition: Transition) -> SandboxLogEntry:
    state = transition.sandbox.state
    level: Level = "info" if state in _AT_REST else "debug"
    message, fields = f"the sandbox is {state}", {"logger": "lifecycle", "state": state}
    if ending := transition.ending:
        level, message = "error" if ending.host_fault else "info", f"the sandbox has ended: {ending.detail}"
        fields["reason"] = str(ending.reason)
    return SandboxLogEntry(timestamp=moment(transition.at), level=level, message=message, fields=fields)
