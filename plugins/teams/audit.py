"""The journal's lines about who did what. They have no body, query or key, any of which may be a secret."""

import logging
import re

from aiohttp import web

from agentenv_host.plugin.callers import Caller

log = logging.getLogger(__name__)

_MADE = re.compile(rb'"(?:sandboxID|snapshotID|buildID|secretID|volumeID|id)": ?"([\w.:/-]+)"')


def note(caller: Caller, request: web.Request, response: web.StreamResponse | None) -> None:
    """Of a read, only if it was denied."""
    status = "unanswered" if response is None else response.status
    if request.method in ("GET", "HEAD") and status not in (401, 403):
        return
    body = response.body if isinstance(response, web.Response) and status in (201, 202) else None
    made = b",".join(_MADE.findall(body)).decode() if isinstance(body, bytes) else ""
    what = f"{request.method} {request.rel_url.raw_path[:400]} status={status}" + (f" ids={made}" if made else "")
    log.info("audit: team=%s caller=%r from=%s %s", caller.team or "-", caller.name, request.remote, what)
