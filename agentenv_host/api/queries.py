"""Query strings, and the tokens of pages."""

from typing import Annotated, Literal
from urllib.parse import unquote

from pydantic import AwareDatetime, BaseModel, BeforeValidator, Field, WithJsonSchema

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.operations import MAX_METADATA_KEYS
from agentenv_host.plugin.pages import MAX_PAGE, Page
from agentenv_host.plugin.templates import DEFAULT_TAG
from agentenv_host.sandboxes.records import Query

_AS_TEXT = WithJsonSchema({"type": "string"})


def _from_metadata_filter(text: str) -> dict[str, str]:
    """The SDKs encode each key and value twice, and then the whole as a query value."""
    pairs = [part.partition("=") for part in text.split("&") if part]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("expected KEY=VALUE pairs joined by &")
    if len(found := {unquote(unquote(key)): unquote(unquote(value)) for key, _, value in pairs}) < len(set(pairs)):
        raise ValueError("a key is given two values")
    return found


MetadataFilter = Annotated[
    dict[str, str], Field(max_length=MAX_METADATA_KEYS), BeforeValidator(_from_metadata_filter), _AS_TEXT
]


class SandboxPage(Page):
    state: Annotated[set[Literal["running", "paused"]], BeforeValidator(lambda text: text.split(","))] = Field(
        default=set()
    )
    metadata: MetadataFilter = Field(default={})
    template: str | None = None
    started_after: AwareDatetime | None = None
    order: Literal["asc", "desc", "node"] = "desc"
    """By the time of their start. With `node`, a cluster lists one node after another, which is cheaper."""

    def query(self, team: str) -> Query:
        return Query(
            limit=self.limit + 1,
            paused="paused" in self.state if len(self.state) == 1 else None,
            metadata=self.metadata,
            template=self.template and self.template.removesuffix(f":{DEFAULT_TAG}"),
            started_after=self.started_after.timestamp() if self.started_after else None,
            oldest_first=self.order == "asc",
            after=self.next_token,
            team=team,
        )


class RunningSandboxes(BaseModel):
    metadata: MetadataFilter = Field(default={})

    def query(self, team: str) -> Query:
        return Query(limit=-1, paused=False, metadata=self.metadata, team=team)


class SnapshotPage(Page):
    sandbox_id: str | None = Field(default=None, alias="sandboxID")
    name: str | None = None
    metadata: MetadataFilter = Field(default={})


class EndingPage(Page):
    metadata: MetadataFilter = Field(default={})


class Period(BaseModel):
    start: int | None = None
    end: int | None = None


class Since(BaseModel):
    after: AwareDatetime | None = None

    def includes(self, at: float) -> bool:
        """Clients see times rounded to the microsecond, and ask with one of those."""
        return not self.after or at > self.after.timestamp() + 1e-6


class EventPage(Since):
    sandbox_id: str | None = Field(default=None, alias="sandboxID")
    limit: int = Field(default=MAX_PAGE, ge=1, le=MAX_PAGE)


class WaitForStored(BaseModel):
    wait_for_stored: float = Field(default=0, ge=0, le=3600, alias="waitForStored")
    """Seconds. The reply says whether it is stored by then."""

    def seconds(self, *, has_store: bool) -> float:
        if self.wait_for_stored and not has_store:
            raise InvalidError("this host has no snapshot store to wait for", hint="add the table [s3] or [folder]")
        return self.wait_for_stored
