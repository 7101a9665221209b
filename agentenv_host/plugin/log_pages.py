"""The query of E2B's routes for logs. No I/O."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal, TypeVar, get_args

from pydantic import BaseModel, Field

from agentenv_host.plugin.operations import Reply, moment

Level = Literal["debug", "info", "warn", "error"]


class LogEntry(Reply):
    timestamp: datetime
    level: Level
    message: str


EntryT = TypeVar("EntryT", bound=LogEntry)


class LogQuery(BaseModel):
    cursor: int | None = Field(default=None, ge=0)
    """Unix milliseconds. Entries of that very millisecond are included, in either direction."""
    limit: int = Field(default=1000, ge=0, le=1000)
    direction: Literal["forward", "backward"] = "forward"
    level: Level = "debug"
    """The least that an entry must have."""

    def page(self, entries: Iterable[EntryT]) -> list[EntryT]:
        """`entries` are oldest first."""
        shown, way = get_args(Level)[get_args(Level).index(self.level) :], 1 if self.direction == "forward" else -1
        wanted = [
            entry
            for entry in entries
            if entry.level in shown and (self.cursor is None or (_unix_ms(entry.timestamp) - self.cursor) * way >= 0)
        ]
        return wanted[::way][: self.limit]


def _unix_ms(at: datetime) -> int:
    """Without floats, so that it is what a client reads in the timestamp."""
    return (at - moment(0)) // timedelta(milliseconds=1)
