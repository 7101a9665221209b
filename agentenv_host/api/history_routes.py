"""The routes that say what has happened to sandboxes."""

import itertools
from datetime import datetime

from agentenv_host.api import queries
from agentenv_host.api.operations import Call, Operations
from agentenv_host.api.replies import Ended, Ending, Reply, moment
from agentenv_host.plugin.errors import ConflictError
from agentenv_host.sandboxes.endings import EndedError

operations = Operations()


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


@operations.add("GET", "/sandboxes/{id}/ending", status=200)
async def ending(call: Call) -> Ended:
    """Say why a sandbox ended, and whether that was the host's fault."""
    try:
        await call.agent.registry.get(call.id)
    except EndedError as error:
        return Ended.from_obituary(error.obituary)
    raise ConflictError(f"sandbox {call.id} has not ended")


@operations.add("GET", "/endings", status=200)
async def endings(call: Call, query: queries.Page) -> list[Ended]:
    """List the sandboxes that have ended, latest first. The header X-Next-Token leads to the next page."""
    found = await call.agent.endings.page(query.next_token, query.limit + 1)
    return [Ended.from_obituary(gone) for gone in query.cut(found, call.headers, lambda gone: (gone.ended_at, gone.id))]


@operations.add("GET", "/sandboxes/{id}/console", status=200)
async def console(call: Call, query: queries.Since) -> list[ConsoleLine]:
    """List the last lines of a guest's console and of its VMM."""
    lines = await call.agent.orchestrator.console(call.id)
    return [ConsoleLine(timestamp=moment(line.at), line=line.text) for line in lines if query.includes(line.at)]


@operations.add("GET", "/events", status=200)
async def events(call: Call, query: queries.EventPage) -> list[Event]:
    """List the recent changes of sandboxes' states, oldest first. For more, ask for those after the last."""
    newer = list(itertools.takewhile(lambda event: query.includes(event.at), reversed(call.agent.events.recent)))
    wanted = (event for event in reversed(newer) if query.sandbox_id in (None, event.sandbox.sandbox_id))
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
