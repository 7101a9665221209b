"""The routes under /secrets. None returns a value."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.errors import ConflictError, NotFoundError
from agentenv_host.plugin.operations import Body, Call, Reply, moment, operation
from agentenv_host.plugin.pages import Page
from agentenv_plugins.gateway.headers import check_value
from agentenv_plugins.gateway.keys import Keys
from agentenv_plugins.gateway.secret import ID_PREFIX, LOCATOR_LENGTH, Secret, locator_of_name, purpose_of
from agentenv_plugins.gateway.secret_store import LocalSecrets

MAX_VALUE_CHARACTERS = 16 << 10
READ_AT_ONCE = 32
MAX_KEY_BYTES, MAX_METADATA_VALUE_BYTES, MAX_METADATA_BYTES = 128, 1024, 8192
_ID = re.compile(rf"{ID_PREFIX}([0-9a-f]{{{LOCATOR_LENGTH}}})[0-9a-f]+")


def _as_stored(name: str) -> str:
    if name.lower().startswith(ID_PREFIX):
        raise ValueError(f"it cannot start with {ID_PREFIX}, which marks an id")
    return name.lower()


def _small(metadata: dict[str, str]) -> dict[str, str]:
    sizes = [(len(key.encode()), len(value.encode())) for key, value in metadata.items()]
    if any(key > MAX_KEY_BYTES or value > MAX_METADATA_VALUE_BYTES for key, value in sizes):
        raise ValueError(f"a key may have {MAX_KEY_BYTES} bytes, and a value {MAX_METADATA_VALUE_BYTES}")
    if sum(map(sum, sizes)) > MAX_METADATA_BYTES:
        raise ValueError(f"keys and values may have {MAX_METADATA_BYTES} bytes in all")
    return metadata


class SecretUpdate(Body):
    value: Annotated[str, Field(min_length=1, max_length=MAX_VALUE_CHARACTERS, repr=False), AfterValidator(check_value)]
    metadata: Annotated[dict[str, str], Field(max_length=32), AfterValidator(_small)] | None = None


class NewSecret(SecretUpdate):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]{1,128}$"), AfterValidator(_as_stored)]
    randomized_placeholder: bool | None = None


class SecretPage(Page):
    limit: int = Field(default=100, ge=1, le=100)


class SecretQuery(BaseModel):
    include_placeholder: bool = Field(default=True, alias="includePlaceholder")


class SecretInfo(Reply):
    secret_id: str
    name: str
    current_version: int
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime
    randomized_placeholder: bool
    placeholder: str = ""

    @classmethod
    def of(cls, secret: Secret, *, with_placeholder: bool = True) -> Self:
        info = cls(
            secret_id=secret.id,
            name=secret.name,
            current_version=secret.version,
            metadata=secret.metadata,
            created_at=moment(secret.created_at),
            updated_at=moment(secret.updated_at),
            randomized_placeholder=bool(secret.random),
        )
        if with_placeholder:
            info.placeholder = secret.placeholder
        return info


class SecretRoutes:
    def __init__(self, store: LocalSecrets, keys: Callable[[], Keys]) -> None:
        self._store = store
        self._keys = keys
        self._writing = asyncio.Lock()

    @operation("POST", "/secrets", status=201, access=Access.TEAM)
    async def create(self, call: Call, body: NewSecret) -> SecretInfo:
        """Store a value that rules can put into a sandbox's requests."""
        team = call.caller.team
        locator, now = locator_of_name(body.name, team), time.time()
        secret = Secret(
            id=ID_PREFIX + locator + secrets.token_hex(6),
            name=body.name,
            team=team,
            random=locator + secrets.token_hex(16) if body.randomized_placeholder else None,
            version=1,
            metadata=body.metadata or {},
            created_at=now,
            updated_at=now,
            sealed=self._keys().seal(body.value, purpose_of(body.name, team)),
        )
        async with self._writing:
            if await self._store.get(locator):
                raise ConflictError(f"there is already a secret named {body.name}", hint="update or delete it")
            await self._store.put(locator, secret)
        return SecretInfo.of(secret)

    @operation("GET", "/secrets", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: SecretPage) -> list[SecretInfo]:
        """List secrets. The header X-Next-Token leads to the next page."""
        after = query.next_token[1] if query.next_token else ""
        locators = [each for each in await self._store.locators() if each > after]
        found: list[Secret] = []
        while locators and len(found) <= query.limit:
            batch, locators = locators[:READ_AT_ONCE], locators[READ_AT_ONCE:]
            read = await asyncio.gather(*map(self._store.get, batch))
            found += [secret for secret in read if secret and secret.team == call.caller.team]
        return [SecretInfo.of(secret) for secret in query.cut(found, call.headers, lambda each: (0, each.locator))]

    @operation("GET", "/secrets/{id}", status=200, access=Access.TEAM)
    async def get(self, call: Call, query: SecretQuery) -> SecretInfo:
        """Describe the secret with that id or name."""
        return SecretInfo.of(await self._find(call), with_placeholder=query.include_placeholder)

    @operation("POST", "/secrets/{id}", status=200, access=Access.TEAM)
    async def update(self, call: Call, body: SecretUpdate) -> SecretInfo:
        """Give a secret a new value, which running sandboxes use too."""
        async with self._writing:
            old = await self._find(call)
            changes = {
                "version": old.version + 1,
                "metadata": old.metadata if body.metadata is None else body.metadata,
                "updated_at": time.time(),
                "sealed": self._keys().seal(body.value, purpose_of(old.name, old.team)),
            }
            await self._store.put(old.locator, new := old.model_copy(update=changes))
        return SecretInfo.of(new, with_placeholder=False)

    @operation("DELETE", "/secrets/{id}", status=204, access=Access.TEAM)
    async def delete(self, call: Call) -> None:
        """Delete a secret. A request that needs it then gets 502."""
        async with self._writing:
            await self._store.put((await self._find(call)).locator, None)

    async def _find(self, call: Call) -> Secret:
        reference, team = call.id, call.caller.team
        by_id = _ID.fullmatch(reference)
        secret = await self._store.get(by_id[1] if by_id else locator_of_name(reference, team))
        if not secret or secret.team != team or reference.lower() not in (secret.id, secret.name):
            raise NotFoundError(f"there is no secret {reference[:128]!r}")
        return secret
