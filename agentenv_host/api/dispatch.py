"""Serves an operation: parses its request, times it and renders its reply."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from aiohttp import web
from pydantic import BaseModel, ValidationError

from agentenv_host.api.replies import NamedError
from agentenv_host.plugin import server_timing
from agentenv_host.plugin.callers import acting_as, current_caller
from agentenv_host.plugin.config_file import did_you_mean
from agentenv_host.plugin.errors import AgentenvError, InvalidError, status_of
from agentenv_host.plugin.idempotency import KEY_HEADER, Idempotency
from agentenv_host.plugin.operations import BINARY, Call, Operation, refusal_of
from agentenv_host.sandboxes.quotas import Quotas
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.state import metrics

log = logging.getLogger(__name__)

_OF_A_SANDBOX = re.compile(r"(/v\d+)?/sandboxes/\{(?P<parameter>\w+)")


async def handle(
    registry: Registry, quotas: Quotas, idempotency: Idempotency | None, operation: Operation, request: web.Request
) -> web.Response:
    """Whichever plugin a route under /sandboxes/{id} is from, it is not run for another team's sandbox."""

    async def serve() -> web.Response:
        if operation.stores:
            await quotas.check_storage(current_caller().team)
        return await _serve(operation, request)

    named = operation.needs_key and _OF_A_SANDBOX.match(operation.path)
    with acting_as(await registry.authorize(request.match_info[named["parameter"]]) if named else current_caller()):
        if not (operation.idempotent and KEY_HEADER in request.headers):
            return await serve()
        if not idempotency:
            raise InvalidError(f"{KEY_HEADER} is not supported on this host", hint="install the plugin idempotency")
        return await idempotency.once(request, serve)


async def _serve(operation: Operation, request: web.Request) -> web.Response:
    started = time.perf_counter()
    with metrics.stopwatch() as durations_s:
        call = Call(request, request.match_info.get("id", ""), operation.statuses[0], durations_s)
        try:
            result = await operation.function(call, **await _parse(operation, request))
        except AgentenvError as error:
            if not operation.names_errors:
                raise
            if status_of(error) == 500:
                log.error("%s %r failed: %s", request.method, request.path, error)
            return NamedError.response_to(error)
    if isinstance(result, web.StreamResponse):
        return cast(web.Response, result)
    total = {server_timing.TOTAL: time.perf_counter() - started}
    call.headers[server_timing.HEADER] = server_timing.encode(durations_s | total)
    if not operation.reply:
        return web.Response(status=call.status, headers=call.headers)
    if operation.is_binary:
        return web.Response(status=call.status, headers=call.headers, body=result, content_type=BINARY)
    content = operation.reply.dump_json(result, by_alias=True, exclude_unset=True)
    return web.Response(status=call.status, headers=call.headers, body=content, content_type="application/json")


async def _parse(operation: Operation, request: web.Request) -> dict[str, BaseModel]:
    arguments = {}
    if not request.raw_path.isascii():
        raise InvalidError("bad URL: it must be percent-encoded")
    if operation.is_list:
        _check_filters(operation, request)
    if operation.query:
        with parsing("query"):
            values = {name: ",".join(request.query.getall(name)) for name in request.query}
            arguments["query"] = operation.query.model_validate({name: text for name, text in values.items() if text})
    if operation.body:
        with parsing("body"):
            arguments["body"] = operation.body.model_validate_json(await request.read() or b"{}")
    return arguments


@contextmanager
def parsing(part: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise refusal_of(error, part) from None


def _check_filters(operation: Operation, request: web.Request) -> None:
    """A list that ignored a filter would look filtered, and its caller may go on to delete all that is in it."""
    fields = operation.query.model_fields if operation.query else {}
    known = [field.alias or name for name, field in fields.items()]
    for name in request.query:
        if name not in known and name != "teamID":  # which E2B's clients may send; the key decides the team
            hint = did_you_mean(name[:64], known) if known else "it takes none"
            raise InvalidError(f"bad request query: this list has no parameter {name[:64]!r}", hint=hint)
