"""A webhook as it is stored."""

from typing import Literal

from pydantic import ConfigDict, Field

from agentenv_host.plugin.stored import Stored


class Webhook(Stored):
    model_config = ConfigDict(hide_input_in_errors=True)
    format: Literal[1] = 1
    id: str
    team: str
    name: str
    url: str = Field(repr=False)
    """It may have a password or a token in it."""
    types: tuple[str, ...]
    secret: str = Field(repr=False)
    created_at: float
    enabled_at: float | None
    """It is owed the events since then, even by a node that hears of it later. None while it is disabled."""
