"""Query strings of the list routes, and their page tokens."""

import base64
import json
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar
from urllib.parse import unquote

from aiohttp import web
from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from agentenv_host.api.bodies import MAX_METADATA_KEYS, invalid
from agentenv_host.sandboxes.records import Query
from agentenv_host.templates.names import DEFAULT_TAG

MAX_PAGE = 1000

ItemT = TypeVar("ItemT")
Position = tuple[float, str]


def _from_token(token: str) -> object:
    try:
        return json.loads(base64.urlsafe_b64decode(token))
    except (ValueError, RecursionError):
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
    next_token: Annotated[Position, BeforeValidator(_from_token)] | None = None

    def reply(
        self, items: Sequence[ItemT], render: Callable[[ItemT], object], position: Callable[[ItemT], Position]
    ) -> web.Response:
        """`items` has one more than the limit if there is another page."""
        response = web.json_response([render(item) for item in items[: self.limit]])
        if len(items) > self.limit:
            token = json.dumps(position(items[self.limit - 1])).encode()
            response.headers["X-Next-Token"] = base64.urlsafe_b64encode(token).decode()
        return response


PageT = TypeVar("PageT", bound=Page)


def parse(request: web.Request, model: type[PageT]) -> PageT:
    values = {name: ",".join(request.query.getall(name)) for name in request.query}
    try:
        return model.model_validate({name: value for name, value in values.items() if value})
    except ValidationError as error:
        raise invalid("query", error) from None


class SandboxPage(Page):
    state: Annotated[set[Literal["running", "paused"]], BeforeValidator(lambda text: text.split(","))] = set()
    metadata: Annotated[
        dict[str, str], Field(max_length=MAX_METADATA_KEYS), BeforeValidator(_from_metadata_filter)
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
