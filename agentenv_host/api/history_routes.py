"""The routes that say what has happened to sandboxes."""

import itertools
from dataclasses import dataclass
from datetime import datetime

from agentenv_host.api import queries
from agentenv_host.api.replies import Ended, Ending
from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import ConflictError
from agentenv_host.plugin.operations import Call, Reply, moment, operation
from agentenv_host.sandboxes.endings import EndedError, Endings
from agentenv_host.sandboxes.events import Events
from agentenv_host.sandboxes.orchestrator import Orchestrator


class ConsoleLine(Reply):
    timestamp: datetime
    line: str


class Event(Reply):
    timestamp: datetime
    sandbox_id: str
    template_id: str
    before: str | None
    state: str
    ending: Ending | None


@dataclass(frozen=True)
class HistoryRoutes:
    orchestrator: Orchestrator
    ended: Endings
    transitions: Events

    @operation("GET", "/sandboxes/{id}/ending", status=200, access=Access.TEAM)
    async def ending(self, call: Call) -> Ended:
        """Say why a sandbox ended, and whether that was the host's fault."""
        try:
            await self.orchestrator.get(call.id)
        except EndedError as error:
            return Ended.from_record(error.ended)
        raise ConflictError(f"sandbox {call.id} has not ended")

    @operation("GET", "/endings", status=200, access=Access.TEAM)
    async def endings(self, call: Call, query: queries.EndingPage) -> list[Ended]:
        """List the sandboxes that have ended, latest first. The header X-Next-Token leads to the next page."""
        found = await self.ended.page(query.next_token, query.limit + 1, query.metadata)
        return [
            Ended.from_record(gone) for gone in query.cut(found, call.headers, lambda gone: (gone.ended_at, gone.id))
        ]

    @operation("GET", "/sandboxes/{id}/console", status=200, access=Access.TEAM)
    async def console(self, call: Call, query: queries.Since) -> list[ConsoleLine]:
        """List the last lines of a guest's console and of its VMM."""
        lines = await self.orchestrator.console(call.id)
        return [ConsoleLine(timestamp=moment(line.at), line=line.text) for line in lines if query.includes(line.at)]

    @operation("GET", "/events", status=200, access=Access.TEAM)
    async def events(self, call: Call, query: queries.EventPage) -> list[Event]:
        """List the recent changes of sandboxes' states, oldest first. For more, ask for those after the last."""
        newer = list(itertools.takewhile(lambda event: query.includes(event.at), reversed(self.transitions.recent)))
        own = (event for event in reversed(newer) if event.sandbox.team == call.caller.team)
        wanted = (event for event in own if query.sandbox_id in (None, event.sandbox.sandbox_id))
        return [
            Event(
                timestamp=moment(event.at),
                sandbox_id=event.sandbox.sandbox_id,
                template_id=event.sandbox.template,
                before=event.before,
                state=event.sandbox.state,
                ending=Ending.of(event.ending) if event.ending else None,
            )
            for event in itertools.islice(wanted, query.limit)
        ]
