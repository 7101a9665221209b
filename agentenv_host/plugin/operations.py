"""Operations: typed methods from which both the API's routes and its OpenAPI document are made.

An operation takes a `Call`, and may take a `body` and a `query` model. It returns the reply's model, `bytes`, or a
`web.StreamResponse` of bytes that it has sent itself.
"""

import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from aiohttp import web
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from agentenv_host.plugin.callers import Access, Caller, current_caller
from agentenv_host.plugin.errors import InvalidError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Awaitable[Any]])

BINARY = "application/octet-stream"
MAX_METADATA_KEYS = 256


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not contain NUL")
    return text


Text = Annotated[str, AfterValidator(_without_nul)]
Name = Annotated[str, Field(min_length=1, max_length=512)]
CpuCount = Annotated[int, Field(ge=1, le=32)]
MemoryMib = Annotated[int, Field(ge=128, multiple_of=2)]
Timeout = Annotated[int, Field(ge=0, le=30 * 86400)]
DiskMib = Annotated[int, Field(ge=0, le=1 << 20)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, alias_generator=to_camel)


def refusal_of(error: ValidationError, part: str) -> InvalidError:
    """Names the first problem in that part of a request, and does not quote the value."""
    problem = error.errors()[0]
    where = ".".join(str(step)[:64] for step in problem["loc"])
    words = f"bad request {part}", where, problem["msg"].removeprefix("Value error, ")
    return InvalidError(": ".join(filter(None, words)))


def _e2b_spelling(name: str) -> str:
    return to_camel(name).replace("Id", "ID").replace("Mb", "MB")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


class Reply(BaseModel):
    model_config = ConfigDict(alias_generator=_e2b_spelling, populate_by_name=True)


@dataclass
class Call:
    request: web.Request
    id: str
    """The path's first parameter."""
    status: int
    durations_s: dict[str, float]
    """For the reply's Server-Timing. The phases of the request add themselves."""
    headers: dict[str, str] = field(default_factory=dict)
    caller: Caller = field(default_factory=current_caller)


class Operation:
    def __init__(
        self,
        method: str,
        path: str,
        statuses: tuple[int, ...],
        needs_key: bool,
        function: Callable[..., Awaitable[Any]],
        idempotent: bool = False,
        access: Access | None = None,
        stores: bool = False,
    ) -> None:
        hints = typing.get_type_hints(function)
        self.method = method
        self.path = path
        self.statuses = statuses
        self.access = access if needs_key else Access.OPEN
        """None if it states no rule, which leaves it to the administrator."""
        self.needs_key = self.access is not Access.OPEN
        self.stores = stores
        self.function = function
        self.idempotent = idempotent
        self.body: type[BaseModel] | None = hints.get("body")
        self.query: type[BaseModel] | None = hints.get("query")
        self.reply = None if hints["return"] in (type(None), web.StreamResponse) else TypeAdapter(hints["return"])
        self.is_binary = hints["return"] in (bytes, web.StreamResponse)
        self.names_errors = False
        """Set it to have a word such as `not_found` as the `code` of its errors, in place of their status."""
        self.is_list = method == "GET" and typing.get_origin(hints["return"]) is list


def operation(
    method: str,
    *paths: str,
    status: int | tuple[int, ...],
    needs_key: bool = True,
    idempotent: bool = False,
    access: Access | None = None,
    stores: bool = False,
) -> Callable[[FunctionT], FunctionT]:
    """Marks a method. The first status is the usual one. Without `needs_key`, it must authorise its callers itself.

    Without `access`, only the administrator may call it. Under /sandboxes/{id}, another team's sandbox is not found.
    One that `stores` more data is refused to a team that has used up its quota of that.
    One that creates sandboxes or snapshots, and is marked `idempotent`, runs once for each Idempotency-Key.
    """

    def mark(function: FunctionT) -> FunctionT:
        statuses = status if isinstance(status, tuple) else (status,)
        vars(function)["routes"] = [(method, path, statuses, needs_key, idempotent, access, stores) for path in paths]
        return function

    return mark


def operations_of(*handlers: object) -> list[Operation]:
    """Their marked methods, in the order of the source."""
    return [
        Operation(method, path, statuses, needs_key, getattr(handler, name), *options)
        for handler in handlers
        for name, member in vars(type(handler)).items()
        for method, path, statuses, needs_key, *options in getattr(member, "routes", ())
    ]
