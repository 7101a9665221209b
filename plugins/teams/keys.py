"""API keys as they are stored: by their SHA-256. This is a stored format. No I/O."""

import hashlib
import secrets
import time
import uuid
from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from agentenv_host.plugin.stored import Stored

PREFIX = "e2b_"
"""With 40 hex digits after it, a key has the form that E2B's clients expect."""
RANDOM_BYTES = 20


class Key(Stored):
    id: str
    team: str
    name: str
    last_digits: str
    created_at: float
    changed_at: float
    expires_at: float | None = None
    revoked_at: float | None = None

    def status(self) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= time.time() else "active"


class KeyTable(Stored):
    format: Literal[1] = 1
    keys: dict[str, Key] = Field(default={})
    """By digest. A revoked one stays, or a node that has been away would bring it back."""

    def merged(self, others: Mapping[str, Key]) -> "KeyTable":
        """Of two versions of a key, a revoked one wins, and then the later. So the order of merges does not matter."""

        def rank(key: Key) -> tuple[bool, float, str]:
            return key.revoked_at is not None, key.changed_at, key.model_dump_json()

        newer = {
            digest: key
            for digest, key in others.items()
            if (ours := self.keys.get(digest)) != key and (not ours or rank(key) > rank(ours))
        }
        return self.model_copy(update={"keys": self.keys | newer}) if newer else self


def digest_of(secret: str) -> str:
    """A key is random, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def new_key(team: str, name: str, expires_at: float | None) -> tuple[str, Key]:
    """The secret, and what is kept of it."""
    secret, now = PREFIX + secrets.token_hex(RANDOM_BYTES), round(time.time(), 6)
    times = {"created_at": now, "changed_at": now, "expires_at": expires_at}
    return secret, Key.model_validate(
        {"id": str(uuid.uuid4()), "team": team, "name": name, "last_digits": secret[-4:]} | times
    )
