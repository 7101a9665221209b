"""The requests for a group, and the report that each gets."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field

from agentenv_host.plugin.errors import AgentenvError, status_of
from agentenv_host.plugin.operations import MAX_METADATA_KEYS, Body, Reply, Timeout


def _selects_some(metadata: dict[str, str]) -> dict[str, str]:
    if not metadata:
        raise ValueError("give at least one pair, since none would select every sandbox")
    return metadata


class Group(Body):
    """It refuses unknown fields: a condition that was ignored would select more sandboxes than were meant."""

    model_config = ConfigDict(extra="forbid")
    metadata: Annotated[dict[str, str], Field(max_length=MAX_METADATA_KEYS), AfterValidator(_selects_some)]


class GroupPage(Group):
    limit: int | None = Field(default=None, ge=1)
    """The most sandboxes to act on. The report then has a token for the rest."""
    next_token: str = Field(default="", pattern=r"^(\w{1,64}\.\w{0,64})?$")


class PauseGroup(GroupPage):
    memory: bool = True


class ResumeGroup(GroupPage):
    timeout: Timeout = 300


class Failure(Reply):
    code: int
    message: str

    @classmethod
    def of(cls, error: AgentenvError) -> Self:
        return cls(code=status_of(error), message=str(error))


class MemberOutcome(Reply):
    sandbox_id: str
    outcome: Literal["done", "unchanged", "failed"]
    """It is unchanged if it already was as the request would leave it."""
    error: Failure | None = None


class UnansweredNode(Reply):
    node_id: str
    error: Failure


class GroupReport(Reply):
    complete: bool
    """No sandbox failed, and every node answered."""
    sandboxes: list[MemberOutcome]
    unanswered_nodes: list[UnansweredNode]
    next_token: str | None = None
