"""The bodies that say what a sandbox's network may do and has done, in E2B's spelling."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.network import Destinations, EgressPolicy
from agentenv_host.plugin.operations import Reply

INTERNET_ACCESS = AliasChoices("allow_internet_access", "allowInternetAccess")
"""E2B's spelling and AgentENV's. Ignoring either would leave a sandbox online."""
_HOST_MASK = r"^([A-Za-z0-9._:\[\]-]|\$\{PORT\})+$"


class _Egress(BaseModel):
    """Its other fields go to the plugins that own them."""

    model_config = ConfigDict(strict=True, alias_generator=to_camel, extra="allow")
    allow_out: Destinations | None = None
    deny_out: Destinations | None = None

    def egress(self, internet_access: bool | None) -> EgressPolicy:
        return EgressPolicy(
            allow=self.allow_out or (), deny=self.deny_out or (), internet_access=internet_access is not False
        )


class Network(_Egress):
    """The `network` of a create."""

    allow_public_traffic: Annotated[bool, BeforeValidator(lambda given: True if given is None else given)] = True
    mask_request_host: str | None = Field(default=None, max_length=253, pattern=_HOST_MASK)


class UpdateNetwork(_Egress):
    allow_internet_access: bool | None = Field(default=None, validation_alias=INTERNET_ACCESS)


class Destination(Reply):
    allowed: bool
    protocol: str
    address: str | None
    port: int | None
    name: str | None
    count: int
    first_at: datetime
    last_at: datetime


class Connections(Reply):
    destinations: list[Destination]
    omitted: int

    @classmethod
    def of(cls, log: ConnectionLog) -> Self:
        return cls(destinations=[Destination(**asdict(each)) for each in log.entries], omitted=log.omitted)
