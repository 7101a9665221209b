"""Operations: typed functions from which both the routes and the OpenAPI document are made.

An operation takes a `Call`, and may take a `body` and a `query` model. It returns the reply's model.
"""

import time
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, TypeAdapter, ValidationError

from agentenv_host import metrics, server_timing
from agentenv_host.agent import Agent
from agentenv_host.plugin.errors import InvalidError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Awaitable[Any]])


@dataclass
class Call:
    agent: Agent
    request: web.Request
    id: str
    """The path's first parameter."""
    status: int
    durations_s: dict[str, float]
    """For the reply's Server-Timing. The phases of the request add themselves."""
    headers: dict[str, str] = field(default_factory=dict)


class Operation:
    def __init__(self, method: str, path: str, statuses: tuple[int, ...], function: Callable[..., Awaitable[Any]]):
        hints = typing.get_type_hints(function)
        self.method = method
        self.path = path
        self.statuses = statuses
        self.function = function
        self.body: type[BaseModel] | None = hints.get("body")
        self.query: type[BaseModel] | None = hints.get("query")
        self.reply = None if hints["return"] is type(None) else TypeAdapter(hints["return"])

    async def handle(self, agent: Agent, request: web.Request) -> web.Response:
        started = time.perf_counter()
        with metrics.stopwatch() as durations_s:
            call = Call(agent, request, request.match_info.get("id", ""), self.statuses[0], durations_s)
            result = await self.function(call, **await self._parse(request))
        total = {server_timing.TOTAL: time.perf_counter() - started}
        call.headers[server_timing.HEADER] = server_timing.encode(durations_s | total)
        if not self.reply:
            return web.Response(status=call.status, headers=call.headers)
        content = self.reply.dump_json(result, by_alias=True, exclude_unset=True)
        return web.Response(status=call.status, headers=call.headers, body=content, content_type="application/json")

    async def _parse(self, request: web.Request) -> dict[str, BaseModel]:
        arguments = {}
        if not request.raw_path.isascii():
            raise InvalidError("bad URL: it must be percent-encoded")
        try:
            if self.query:
                part = "query"
                values = {name: ",".join(request.query.getall(name)) for name in request.query}
                arguments[part] = self.query.model_validate({name: text for name, text in values.items() if text})
            if self.body:
                part = "body"
                arguments[part] = self.body.model_validate_json(await request.read() or b"{}")
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(str(step)[:64] for step in problem["loc"])
            words = f"bad request {part}", where, problem["msg"].removeprefix("Value error, ")
            raise InvalidError(": ".join(filter(None, words))) from None
        return arguments


class Operations(list[Operation]):
    def add(self, method: str, *paths: str, status: int | tuple[int, ...]) -> Callable[[FunctionT], FunctionT]:
        """The first status is the usual one."""

        def register(function: FunctionT) -> FunctionT:
            statuses = status if isinstance(status, tuple) else (status,)
            self.extend(Operation(method, path, statuses, function) for path in paths)
            return function

        return register
