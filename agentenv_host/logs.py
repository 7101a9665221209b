"""The agent's log: the journal under systemd, and otherwise standard error."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from aiohttp.http import HttpProcessingError
from systemd import journal

from agentenv_host.plugin.text import printable

_sandbox_id = ContextVar[str | None]("sandbox_id", default=None)


@contextmanager
def about(sandbox_id: str | None) -> Iterator[None]:
    """In the journal, what is logged in the block has this as its SANDBOX_ID."""
    token = _sandbox_id.set(sandbox_id)
    try:
        yield
    finally:
        _sandbox_id.reset(token)


class _Formatter(logging.Formatter):
    """Whatever text a record quotes, it is one line, under which only a traceback is indented."""

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        record.message, record.asctime = record.getMessage(), self.formatTime(record)
        if isinstance(error, HttpProcessingError):  # a client's mistake, to which aiohttp gives a traceback
            record.message, error = f"{record.message}: {error.message[:200]}", None
        trace = "".join(traceback.format_exception(error)).splitlines() if error else []
        return "\n  ".join(map(printable, [self.formatMessage(record), *trace]))


class _Journal(logging.Handler):
    """The library's own handler would make a field of every attribute of a record."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"SANDBOX_ID": sandbox_id} if (sandbox_id := _sandbox_id.get()) else {}
        try:
            journal.send(
                self.format(record),
                PRIORITY=journal.JournalHandler.map_priority(record.levelno),
                SYSLOG_IDENTIFIER="agentenv",
                LOGGER=record.name,
                CODE_FILE=record.pathname,
                CODE_LINE=record.lineno,
                CODE_FUNC=record.funcName,
                **fields,
            )
        except Exception:
            self.handleError(record)


def start_logging(level: int) -> None:
    """`level` is for all but the libraries that we use."""
    handler: logging.Handler
    stderr = os.fstat(2)
    if os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        (handler := _Journal()).setFormatter(_Formatter())
    else:
        (handler := logging.StreamHandler()).setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=level, handlers=[handler])
    for library in ("aiohttp", "asyncio", "dbus_fast", "httpcore", "httpx", "pyroute2"):
        logging.getLogger(library).setLevel(logging.WARNING)
