"""Where the agent logs: to the journal under systemd, and otherwise to standard error."""

import logging
import os
import traceback

from aiohttp.http import HttpProcessingError
from systemd import journal

from agentenv_host.plugin.text import printable
from agentenv_host.state.logs import current_sandbox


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
        fields = {"SANDBOX_ID": sandbox_id} if (sandbox_id := current_sandbox.get()) else {}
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
