"""Which sandbox, port and path a request is for. No I/O."""

import re
from typing import NamedTuple

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import InvalidError
from agentenv_plugins.proxy.message import Message

_HOST = re.compile(rb"(\d{1,5})-([a-z0-9]{20})\.")
_PREFIX = re.compile(rb"/proxy(?:/|$|(?=\?))")
_SIGNED = re.compile(rb"/files\?(?:.*&)?signature(?:[=&]|$)")


class Target(NamedTuple):
    sandbox_id: str | None
    """None for a signed URL, which does not name its sandbox."""
    port: int
    path: bytes
    """The path to send to the guest."""


def target_of(request: Message) -> Target | None:
    """None if it is for the API."""
    headers, path = request.headers, request.path
    if host := _HOST.match(headers[b"host"].lower()):
        return Target(host[2].decode(), _port(host[1], "the host name's first part"), path)
    if (named := headers.get(b"e2b-sandbox-id")) is not None:
        port = headers.get(b"e2b-sandbox-port")
        return Target(named.decode("latin-1"), envd.PORT if port is None else _port(port, "E2b-Sandbox-Port"), path)
    if prefix := _PREFIX.match(path):
        if (named := headers.get(b"x-agentenv-sandbox-id")) is None:
            raise InvalidError("a request under /proxy needs X-Agentenv-Sandbox-Id and X-Agentenv-Target-Port")
        port = headers.get(b"x-agentenv-target-port", b"")
        return Target(named.decode("latin-1"), _port(port, "X-Agentenv-Target-Port"), b"/" + path[prefix.end() :])
    return Target(None, envd.PORT, path) if _SIGNED.match(path) else None


def _port(text: bytes, where: str) -> int:
    if not (text.isdigit() and len(text) <= 5 and 0 < (port := int(text)) < 65536):
        raise InvalidError(f"{where} must be a port number from 1 to 65535")
    return port
