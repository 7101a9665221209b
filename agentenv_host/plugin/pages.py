"""The API's lists come in pages."""

import base64
import json
from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel
from pydantic_core import from_json

NEXT_TOKEN = "X-Next-Token"
DEFAULT_PAGE = 100
MAX_PAGE = 1000

ItemT = TypeVar("ItemT")
Position = tuple[float, str]


def token_after(at: float, name: str) -> str:
    """Leads to the items after the one with that time and id."""
    return base64.urlsafe_b64encode(json.dumps([at, name]).encode()).decode()


def _from_token(token: str) -> object:
    try:
        return from_json(base64.urlsafe_b64decode(token))
    except ValueError:
        raise ValueError("not a token that this agent gave out") from None


class Page(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    limit: int = Field(default=DEFAULT_PAGE, ge=1, le=MAX_PAGE)
    next_token: Annotated[Position, BeforeValidator(_from_token), WithJsonSchema({"type": "string"})] | None = None

    def cut(
        self, items: Sequence[ItemT], headers: dict[str, str], position: Callable[[ItemT], Position]
    ) -> Sequence[ItemT]:
        """`items` has one more than the limit if there is another page, whose token then goes in `headers`."""
        if len(items) > self.limit:
            headers[NEXT_TOKEN] = token_after(*position(items[self.limit - 1]))
        return items[: self.limit]
