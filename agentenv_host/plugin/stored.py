"""The base of stored records, which agents of different releases read and rewrite. No I/O."""

from typing import Annotated, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, field_validator

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.errors import ConflictError

DataclassT = TypeVar("DataclassT")

Whole = Annotated[DataclassT, PlainSerializer(vars)]
"""For a dataclass in a record. Pydantic reads its unknown fields, but would not write them."""
Team = Annotated[str, Field(exclude_if=lambda team: team == DEFAULT_TEAM)]
"""A record's owner. The default team is left out, since the first release refuses the field."""


class Stored(BaseModel):
    """Keeps the fields that a later release has added. A `format` above those that it names is refused."""

    model_config = ConfigDict(frozen=True, extra="allow")

    @field_validator("format", mode="before", check_fields=False)
    @classmethod
    def _refuse_newer(cls, found: object) -> object:
        newest = max(get_args(cls.model_fields["format"].annotation))
        if isinstance(found, int) and found > newest:
            raise ConflictError(
                f"a stored {cls.__name__.lstrip('_')} has format {found}, and this agent reads only up to {newest}",
                hint="upgrade agentenv-host on this host",
            )
        return found
