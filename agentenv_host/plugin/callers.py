"""Who is making a request, and for which team. No I/O."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

DEFAULT_TEAM = "default"
"""The administrator's own team. It has all that was made before there were teams."""
TEAM_PATTERN = r"[a-z0-9][a-z0-9_-]{0,62}"
TEAM_HEADER = "Agentenv-Team"
"""Names the team for which an administrator acts."""


@dataclass(frozen=True)
class Caller:
    team: str
    """Whose objects it sees, and who owns what it makes."""
    is_admin: bool = False
    name: str = ""
    """Of the key or the person, for the audit log."""

    def may_reach(self, team: str) -> bool:
        """Whether it may use an object of that team whose id it gives. A list has only its own team's."""
        return self.is_admin or team == self.team


ADMINISTRATOR = Caller(DEFAULT_TEAM, is_admin=True, name="administrator")
ANONYMOUS = Caller("", name="anonymous")
"""Of a route that takes no key. It owns nothing."""


class Access(enum.StrEnum):
    """Who may call a route."""

    ADMIN = "admin"
    TEAM = "team"
    """Any key. Sandboxes, templates and snapshots are looked up for its team; a plugin keeps its own objects apart."""
    OPEN = "open"
    """No key. The route authorises its callers itself."""


_caller = ContextVar("caller", default=ADMINISTRATOR)


def current_caller() -> Caller:
    """Of the request that began this task. The agent's own work is the administrator's."""
    return _caller.get()


@contextmanager
def acting_as(caller: Caller) -> Iterator[None]:
    """For the block, and the tasks that it starts."""
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def scoped(name: str, team: str | None = None) -> str:
    """A key that no other pair of name and team has. The default team's names stay as earlier releases stored them."""
    team = current_caller().team if team is None else team
    return name if team == DEFAULT_TEAM and not name.startswith("~") else f"~{team}~{name}"


def unscoped(key: str) -> tuple[str, str]:
    """The name and the team."""
    team, _, name = key[1:].partition("~")
    return (name, team) if key.startswith("~") else (key, DEFAULT_TEAM)
