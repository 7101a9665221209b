"""Query strings, and the tokens of pages."""

import base64
import json
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar
from urllib.parse import unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel
from pydantic_core import from_json

from agentenv_host.api.bodies import MAX_METADATA_KEYS
from agentenv_host.sandboxes.records import Query
from agentenv_host.templates.names import DEFAULT_TAG

MAX_PAGE = 1000
_AS_TEXT = WithJsonSchema({"type": "string"})

ItemT = TypeVar("ItemT")
Position = tuple[float, str]


def _from_token(token: str) -> object:
    try:
        return from_json(base64.urlsafe_b64decode(token))
    except ValueError:
        raise ValueError("not a token that this agent gave out") from None


def _from_metadata_filter(text: str) -> dict[str, str]:
    """The SDKs encode each key and value twice, and then the whole as a query value."""
    pairs = [part.partition("=") for part in text.split("&") if part]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("expected KEY=VALUE pairs joined by &")
    return {unquote(unquote(key)): unquote(unquote(value)) for key, _, value in pairs}


class Page(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    limit: int = Field(default=100, ge=1, le=MAX_PAGE)
    next_token: Annotated[Position, BeforeValidator(_from_token), _AS_TEXT] | None = None

    def cut(
        self, items: Sequence[ItemT], headers: dict[str, str], position: Callable[[ItemT], Position]
    ) -> Sequence[ItemT]:
        """`items` has one more than the limit if there is another page, whose token then goes in `headers`."""
        if len(items) > self.limit:
            token = json.dumps(position(items[self.limit - 1])).encode()
            headers["X-Next-Token"] = base64.urlsafe_b64encode(token).decode()
        return items[: self.limit]


class SandboxPage(Page):
    state: Annotated[set[Literal["running", "paused"]], BeforeValidator(lambda text: text.split(","))] = set()
    metadata: Annotated[
        dict[str, str], Field(max_length=MAX_METADATA_KEYS), BeforeValidator(_from_metadata_filter), _AS_TEXT
    ] = {}
    template: str | None = None
    started_after: AwareDatetime | None = None
    order: Literal["asc", "desc"] = "desc"

    def query(self) -> Query:
        return Query(
            limit=self.limit + 1,
            paused="paused" in self.state if len(self.state) == 1 else None,
            metadata=self.metadata,
            template=self.template and self.template.removesuffix(f":{DEFAULT_TAG}"),
            started_after=self.started_after.timestamp() if self.started_after else None,
            oldest_first=self.order == "asc",
            after=self.next_token,
        )


class SnapshotPage(Page):
    sandbox_id: str | None = Field(default=None, alias="sandboxID")
    name: str | None = None


class Period(BaseModel):
    start: int | None = None
    end: int | None = None


class LogPage(BaseModel):
    logs_offset: int = Field(default=0, ge=0, alias="logsOffset")
    limit: int = Field(default=100, ge=0, le=MAX_PAGE)


class Named(BaseModel):
    name: str


class Permit(BaseModel):
    permit: str


class Since(BaseModel):
    after: AwareDatetime | None = None

    def includes(self, at: float) -> bool:
        """Clients see times rounded to the microsecond, and ask with one of those."""
        return not self.after or at > self.after.timestamp() + 1e-6


class EventPage(Since):
    sandbox_id: str | None = Field(default=None, alias="sandboxID")
    limit: int = Field(default=MAX_PAGE, ge=1, le=MAX_PAGE)
