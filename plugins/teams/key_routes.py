"""The routes under /api-keys. Only the administrator changes keys, or one could outlive its end date."""

import time
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, ConfigDict, Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import InvalidError, NotFoundError
from agentenv_host.plugin.operations import Body, Call, Reply, moment, operation
from agentenv_plugins.teams.key_store import KeyStore
from agentenv_plugins.teams.keys import PREFIX, RANDOM_BYTES, Key, digest_of, new_key
from agentenv_plugins.teams.settings import TeamName

_KeyName = Annotated[str, Field(max_length=128, pattern=r"^[^\x00-\x1f\x7f]*$")]
_LATEST = datetime.fromisoformat("9000-01-01T00:00:00Z")


class KeyChange(Body):
    """A misspelt field is refused, since it may be the end date."""

    model_config = ConfigDict(extra="forbid")
    name: _KeyName = ""
    expires_at: Annotated[AwareDatetime, Field(lt=_LATEST)] | None = None


class NewKey(KeyChange):
    team: TeamName | None = None
    """By default, the one that the caller acts for."""


class Mask(Reply):
    prefix: str
    value_length: int
    masked_value_prefix: str
    masked_value_suffix: str


class ListedKey(Reply):
    id: str
    name: str
    team: str
    mask: Mask
    status: Literal["active", "expired", "revoked"]
    created_at: datetime
    expires_at: datetime | None


class CreatedKey(ListedKey):
    key: str


def _fields_of(key: Key) -> dict[str, Any]:
    mask = Mask(
        prefix=PREFIX, value_length=2 * RANDOM_BYTES, masked_value_prefix="", masked_value_suffix=key.last_digits
    )
    times = {"created_at": moment(key.created_at), "expires_at": key.expires_at and moment(key.expires_at)}
    return key.model_dump(include={"id", "name", "team"}) | times | {"mask": mask, "status": key.status()}


def _end_of(body: KeyChange) -> float | None:
    if body.expires_at and body.expires_at.timestamp() <= time.time():
        raise InvalidError(f"the end date, {body.expires_at}, has passed", hint="to end a key now, revoke it")
    return body.expires_at.timestamp() if body.expires_at else None


@dataclass(frozen=True)
class KeyRoutes:
    _store: KeyStore

    @operation("POST", "/api-keys", status=201, access=Access.ADMIN)
    async def create(self, call: Call, body: NewKey) -> CreatedKey:
        """Make a key for a team. No later reply has it."""
        secret, key = new_key(body.team or call.caller.team, body.name, _end_of(body))
        await self._store.put(digest_of(secret), key)
        return CreatedKey(**_fields_of(key), key=secret)

    @operation("GET", "/api-keys", status=200, access=Access.TEAM)
    async def search(self, call: Call) -> list[ListedKey]:
        """List the team's keys, or for the administrator all, oldest first."""
        await self._store.refresh()
        keys = sorted(self._store.keys.values(), key=lambda key: key.created_at)
        return [ListedKey(**_fields_of(key)) for key in keys if call.caller.may_reach(key.team)]

    @operation("PATCH", "/api-keys/{id}", status=200, access=Access.ADMIN)
    async def change(self, call: Call, body: KeyChange) -> ListedKey:
        """Rename a key, or set its end date. With null, it has none."""
        given = {"name": body.name, "expires_at": _end_of(body)}
        return ListedKey(
            **_fields_of(await self._update(call.id, {name: given[name] for name in body.model_fields_set}))
        )

    @operation("DELETE", "/api-keys/{id}", status=204, access=Access.ADMIN)
    async def revoke(self, call: Call) -> None:
        """Revoke a key for good. The team keeps all that it has."""
        await self._update(call.id, {"revoked_at": time.time()})

    async def _update(self, key_id: str, changes: dict[str, Any]) -> Key:
        await self._store.refresh()
        for digest, key in self._store.keys.items():
            if key.id == key_id:
                later = max(time.time(), key.changed_at + 1e-3)  # the node that changed it last may have a fast clock
                await self._store.put(digest, key.model_copy(update=changes | {"changed_at": later}))
                return self._store.keys[digest]
        raise NotFoundError(f"no key has the id {key_id[:64]!r}", hint="see agentenv key ls")
