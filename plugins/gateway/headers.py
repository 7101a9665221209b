"""Which headers may be set, and which of a guest's are passed on. No I/O."""

import re
from collections.abc import Collection, Iterable

Header = tuple[bytes, bytes]

SANDBOX_ID = b"Agentenv-Sandbox-Id"
TEAM = b"Agentenv-Team"
OWN_PREFIX = b"agentenv-"
HOP_BY_HOP = frozenset(b"connection keep-alive proxy-authorization proxy-connection te trailer upgrade".split())
_WRITTEN_ANEW = HOP_BY_HOP | {b"content-length", b"host", b"transfer-encoding"}
_OF_PROXIES = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"x-original-", b"x-rewrite-url", b"x-host")
"""A server may believe these over the connection and the Host header."""
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_PUNCTUATION = b"!#$%&'*+.^_`|~"
_AS_HYPHENS = bytes.maketrans(_PUNCTUATION, b"-" * len(_PUNCTUATION))


def key_of(name: bytes) -> bytes:
    """Equal for names that some server takes to be the same, as CGI does with hyphens and underscores."""
    return name.lower().translate(_AS_HYPHENS)


def check_value(value: str) -> str:
    if _CONTROL.search(value):
        raise ValueError("a header's value cannot have a line end or another control character")
    return value


def check_settable(headers: dict[str, str]) -> dict[str, str]:
    seen = set()
    for name, value in headers.items():
        if not _TOKEN.fullmatch(name):
            raise ValueError(f"{name[:64]!r} is not the name of a header")
        if (key := key_of(name.encode())) in _WRITTEN_ANEW:
            raise ValueError(f"the header {name} cannot be set")
        if key in seen:
            raise ValueError(f"the header {name} is set twice")
        seen.add(key)
        check_value(value)
    return headers


def passed_on(headers: Iterable[Header], replaced: Collection[bytes]) -> list[Header]:
    """`replaced` has the names that the host sets or drops."""
    dropped = _WRITTEN_ANEW | set(map(key_of, replaced))
    keyed = ((key_of(name), name, value) for name, value in headers)
    return [(name, value) for key, name, value in keyed if not (key in dropped or key.startswith(_OF_PROXIES))]


def values_of(headers: Iterable[Header], lower_name: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == lower_name]


def encode(first_line: bytes, headers: Iterable[Header]) -> bytes:
    return b"%b\r\n%b\r\n" % (first_line, b"".join([b"%b: %b\r\n" % header for header in headers]))
