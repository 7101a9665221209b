"""Which sandbox, port and path a request is for. No I/O."""

import base64
import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from aiohttp import web

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import InvalidError

SANDBOX_ID, SANDBOX_PORT = "E2b-Sandbox-Id", "E2b-Sandbox-Port"
PREFIXED_ID, PREFIXED_PORT = "X-Agentenv-Sandbox-Id", "X-Agentenv-Target-Port"

_HOST = re.compile(r"(\d{1,5})-([a-z0-9]{20})\.")
_PREFIX = re.compile(r"/proxy(?:/|$|(?=\?))")


class UnknownSignatureError(InvalidError):
    pass


@dataclass(frozen=True)
class Target:
    sandbox_id: str
    port: int
    path: str
    """With the query, exactly as the client encoded them."""


def is_for_a_guest(request: web.Request) -> bool:
    named = SANDBOX_ID in request.headers or _HOST.match(_host(request))
    return bool(named or _PREFIX.match(request.raw_path) or _is_signed(request))


def target_of(request: web.Request, access_tokens: Iterable[tuple[str, str]]) -> Target:
    headers, path = request.headers, request.rel_url.raw_path_qs
    if host := _HOST.match(_host(request)):
        return Target(host[2], _port(host[1], "the host name's first part"), path)
    if SANDBOX_ID in headers:
        return Target(headers[SANDBOX_ID], _port(headers.get(SANDBOX_PORT, str(envd.PORT)), SANDBOX_PORT), path)
    if prefix := _PREFIX.match(path):
        if PREFIXED_ID not in headers:
            raise InvalidError(f"a request under /proxy needs the headers {PREFIXED_ID} and {PREFIXED_PORT}")
        return Target(
            headers[PREFIXED_ID], _port(headers.get(PREFIXED_PORT, ""), PREFIXED_PORT), f"/{path[prefix.end() :]}"
        )
    operation = "read" if request.method in ("GET", "HEAD") else "write"
    return Target(_signer(request.query, operation, access_tokens), envd.PORT, path)


def _host(request: web.Request) -> str:
    return request.headers.get("Host", "").lower()


def _port(text: str, where: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and 0 < int(text) < 65536):
        raise InvalidError(f"{where} must be a port number from 1 to 65535")
    return int(text)


def _is_signed(request: web.Request) -> bool:
    return request.path == "/files" and "signature" in request.query


def _signer(query: Mapping[str, str], operation: str, access_tokens: Iterable[tuple[str, str]]) -> str:
    """The sandbox whose token gives this signature. Its envd checks it again, and its expiry."""

    def encoded(text: str) -> bytes:
        return text.encode(errors="surrogateescape")

    start = hashlib.sha256(encoded(f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"))
    expiry = encoded(f":{query['signature_expiration']}") if "signature_expiration" in query else b""
    given = encoded(query["signature"])
    for sandbox_id, token in access_tokens:
        digest = start.copy()
        digest.update(token.encode() + expiry)
        if hmac.compare_digest(b"v1_" + base64.b64encode(digest.digest()).rstrip(b"="), given):
            return sandbox_id
    raise UnknownSignatureError("the signature is wrong, or its sandbox is gone")
