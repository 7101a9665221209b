"""What is stored of a request: two digests. A body may hold secrets, and without the key they cannot be guessed at."""

import hashlib
import hmac
import json
import re
from dataclasses import dataclass

from aiohttp import web
from pydantic_core import from_json

from agentenv_host.plugin.callers import scoped
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.idempotency import KEY_HEADER

_KEY = re.compile("[ -~]{1,255}")
"""Wider than E2B's, since a key that is merely spelt otherwise does no harm."""


@dataclass(frozen=True)
class Digests:
    key: str
    request: str
    """The same whatever the order, spacing and escapes of the JSON, and with or without /v2."""


async def digests_of(request: web.Request) -> Digests:
    if not _KEY.fullmatch(key := "\n".join(request.headers.getall(KEY_HEADER))):
        hint = "send one, of 1 to 255 printable ASCII characters"
        raise InvalidError(f"{key[:64]!r} cannot be an {KEY_HEADER}", hint=hint)
    try:
        body = from_json(await request.read() or b"{}")
    except ValueError as error:
        raise InvalidError(f"bad request body: Invalid JSON: {error}") from None
    meaning = request.method, request.path.removeprefix("/v2"), sorted(request.query.items()), body
    canonical = json.dumps(meaning, sort_keys=True).encode()
    secret = scoped(key).encode()  # each team has keys of its own
    return Digests(hashlib.sha256(secret).hexdigest(), hmac.new(secret, canonical, "sha256").hexdigest())
