"""Finds the sandbox whose token has signed a URL. Its envd checks the signature again, and its expiry.

E2B's signed URLs name no sandbox and need no API key, so anyone can ask for a search, which hashes each token in turn.
"""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Iterable
from urllib.parse import parse_qsl

from agentenv_host.plugin.errors import CapacityError

WASTED_HASHES_PER_S = 50_000
"""For searches that find nothing: about a twentieth of a processor. As many may be spent at once."""

_SIGNATURE = re.compile(r"v1_([A-Za-z0-9+/]{43})")


class SignatureSearch:
    def __init__(self) -> None:
        self._paid_until = 0.0

    def find(self, access_tokens: Iterable[tuple[str, str]], method: str, path: str) -> str | None:
        """`access_tokens` pairs each id with its token. Raises CapacityError after too many wrong signatures."""
        query = dict(parse_qsl(path.partition("?")[2], keep_blank_values=True, errors="surrogateescape"))
        if not (signature := _SIGNATURE.fullmatch(query.get("signature", ""))):
            return None
        if self._paid_until > (now := time.monotonic()) + 1:
            raise CapacityError("too many URLs with a wrong signature have come in", hint="try again later")
        operation = "read" if method in ("GET", "HEAD") else "write"
        start = hashlib.sha256(_encoded(f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"))
        expiry = _encoded(f":{query['signature_expiration']}") if "signature_expiration" in query else b""
        given, tried = base64.b64decode(signature[1] + "="), 0
        for sandbox_id, token in access_tokens:
            digest = start.copy()
            digest.update(token.encode() + expiry)
            if hmac.compare_digest(digest.digest(), given):
                return sandbox_id
            tried += 1
        # A long expiry is hashed with every token, so it costs as several do.
        self._paid_until = max(self._paid_until, now) + tried * (1 + len(expiry) // 64) / WASTED_HASHES_PER_S
        return None


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
