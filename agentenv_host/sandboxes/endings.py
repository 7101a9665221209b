"""Why each sandbox ended, kept for a while after its record is deleted."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from sqlite3 import Connection
from typing import Literal

from pydantic import Field

from agentenv_host.plugin.callers import DEFAULT_TEAM, current_caller
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.idempotency import Write
from agentenv_host.plugin.sandboxes import Ending, Reason
from agentenv_host.plugin.stored import Stored, Team, Whole
from agentenv_host.plugin.supervisor import Line
from agentenv_host.sandboxes.records import Record, Used
from agentenv_host.state import metrics
from agentenv_host.state.config import Config
from agentenv_host.state.database import Database
from agentenv_host.state.ids import now

log = logging.getLogger(__name__)

CONSOLE_LINES_KEPT = 100
SCANNED_AT_ONCE = 500
"""A filter that few endings pass would otherwise keep the database from every create until it had read them all."""
_SCAN = """
    SELECT ended_at, id, iif(
        coalesce(obituary ->> 'team', ?) != ?
        OR EXISTS (SELECT key, value FROM json_each(?) EXCEPT SELECT key, value FROM json_each(obituary, '$.metadata')),
        NULL,
        obituary
    ) FROM endings WHERE ended_at >= ? AND (ended_at, id) < (?, ?) ORDER BY ended_at DESC, id DESC LIMIT ?
"""
_GONE = "the sandbox was killed or reached its end of life"  # the SDKs look for these words


class EndedSandbox(Stored):
    """This is a stored format."""

    format: Literal[1] = 1
    id: str
    team: Team = DEFAULT_TEAM
    template: str
    parent_id: str | None = None
    metadata: dict[str, str] = Field(default={})
    started_at: float
    ended_at: float = Field(default_factory=now)
    ending: Whole[Ending]
    used: Used | None = None
    console: Sequence[Whole[Line]] = ()
    """Its last lines, if its VM stopped unasked."""


class EndedError(NotFoundError):
    def __init__(self, ended: EndedSandbox) -> None:
        super().__init__(f"sandbox {ended.id} was not found: {explain(ended.ending)}")
        self.ended = ended


def explain(ending: Ending) -> str:
    """Programs may read the part in brackets, since the SDKs pass on nothing but this text."""
    earlier = f"; before that, {ending.io_error}" if ending.io_error and ending.reason is not Reason.IO_ERROR else ""
    return f"{_GONE} [reason={ending.reason} host_fault={str(ending.host_fault).lower()}]: {ending.detail}{earlier}"


class Endings:
    def __init__(self, database: Database, config: Config) -> None:
        self._database = database
        self._config = config

    async def replace(
        self, record: Record, ending: Ending, console: Sequence[Line], *, durable: bool, also: Write
    ) -> None:
        """Delete the record, and keep this in its place."""
        known = record.model_dump(include={"id", "team", "template", "parent_id", "metadata", "started_at", "used"})
        ended = EndedSandbox(**known, ending=ending, console=console[-CONSOLE_LINES_KEPT:])
        await self.add(ended, durable=durable, also=also)

    async def add(self, ended: EndedSandbox, *, durable: bool, also: Write = lambda _: None) -> None:
        ending, oldest = ended.ending, self._oldest()
        row = ended.id, ended.ended_at, ended.model_dump_json()

        def swap(db: Connection) -> None:
            db.execute("DELETE FROM sandboxes WHERE id = ?", (ended.id,))
            db.execute("DELETE FROM endings WHERE ended_at < ?", (oldest,))
            db.execute("REPLACE INTO endings VALUES (?, ?, ?)", row)
            also(db)

        with metrics.phase("record"):
            await self._database.run(swap, durable=durable)
        metrics.count_ending(ending)
        level = logging.WARNING if ending.host_fault else logging.INFO
        log.log(level, "sandbox %s has ended (%s): %s", ended.id, ending.reason, ending.detail)

    async def not_found(self, sandbox_id: str) -> NotFoundError:
        """The error for an id that no sandbox has."""
        query = "SELECT obituary FROM endings WHERE ended_at >= ? AND id = ?"
        values = self._oldest(), sandbox_id.encode(errors="replace").decode()
        if row := await self._database.run(lambda db: db.execute(query, values).fetchone()):
            return EndedError(EndedSandbox.model_validate_json(row[0]))
        return self.unknown(sandbox_id)

    def unknown(self, sandbox_id: str) -> NotFoundError:
        kept_s = self._config.sandboxes.endings_kept_s
        detail = f"none with that id ended here in the last {kept_s} s"
        return NotFoundError(f"sandbox {sandbox_id[:64]!r} was not found: {_GONE} [reason=unknown]: {detail}")

    async def page(
        self, after: tuple[float, str] | None, limit: int, metadata: Mapping[str, str] = {}
    ) -> list[EndedSandbox]:
        """The caller's team's with that metadata, latest first. `after` is the time and id of the last one seen."""

        def scan(db: Connection) -> tuple[list[EndedSandbox], tuple[float, str] | None]:
            rows = db.execute(_SCAN, (*wanted, self._oldest(), *position, count)).fetchall()
            passed = [EndedSandbox.model_validate_json(text) for *_, text in rows if text]
            return passed, rows[-1][:2] if len(rows) == count else None

        found: list[EndedSandbox] = []
        wanted = DEFAULT_TEAM, current_caller().team, json.dumps(dict(metadata))
        position, count = after or (float("inf"), ""), SCANNED_AT_ONCE if metadata else limit
        while True:
            passed, last = await self._database.run(scan)
            found += passed
            if not last or len(found) >= limit:
                return found[:limit]
            position, count = last, SCANNED_AT_ONCE

    def _oldest(self) -> float:
        return time.time() - self._config.sandboxes.endings_kept_s
