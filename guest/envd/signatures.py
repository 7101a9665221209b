"""Signed URLs, which grant one operation on one path to a client that has no token."""

import binascii
import hashlib
import hmac
import re
import time
from collections.abc import Mapping

from .errors import Code, RequestError

OPERATIONS = {"GET": "read", "POST": "write"}

_SECONDS = re.compile(r"-?[0-9]{1,18}")


def check_signature(method: str, query: Mapping[str, str], token: bytes) -> None:
    expiry = query.get("signature_expiration")
    fields = [_raw(query.get("path", "")), _raw(OPERATIONS[method]), _raw(query.get("username", "")), token]
    if expiry is not None:
        if not _SECONDS.fullmatch(expiry):
            raise RequestError(Code.UNAUTHENTICATED, "signature_expiration must be in Unix seconds")
        fields.append(_raw(expiry))
    digest = binascii.b2a_base64(hashlib.sha256(b":".join(fields)).digest(), newline=False)
    if not hmac.compare_digest(_raw(query["signature"]), b"v1_" + digest.rstrip(b"=")):
        raise RequestError(Code.UNAUTHENTICATED, "invalid signature")
    if expiry is not None and int(expiry) < int(time.time()):
        raise RequestError(Code.UNAUTHENTICATED, "signature is already expired")


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
