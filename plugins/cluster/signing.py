"""The signatures of calls between nodes: HMACs, keyed by the cluster's secret. This is a wire format. No I/O.

A call's covers its receiver, method, URL, headers and body, the time and a nonce. That of its reply, and of each frame
of a streamed body, covers the call's own, and so fits no other call.
"""

import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Literal, Self, cast

from agentenv_host.plugin.errors import InvalidError

PREFIX = "v2 "
STREAMED = "streamed"
MAX_FRAME_BYTES = 1 << 20
_LENGTH_BYTES, _MAC_BYTES = 4, 32
_PROOF = re.compile(PREFIX + r"(api|open) ([1-9]) ([0-9]{1,15}) ([0-9a-f]{32}) ([0-9a-z]+) ([!-~]+) ([0-9a-f]{64})")

Kind = Literal["api", "open"]
"""Anyone can have a node relay an open call, so that vouches for no caller."""


@dataclass(frozen=True)
class Proof:
    kind: Kind
    hops: int
    at_ms: int
    nonce: str
    body: str
    """Its SHA-256, or STREAMED."""
    header_names: str
    """With commas between."""
    mac: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (parts := _PROOF.fullmatch(text)):
            return None
        return cls(cast(Kind, parts[1]), int(parts[2]), int(parts[3]), parts[4], parts[5], parts[6], parts[7])

    def __str__(self) -> str:
        return PREFIX + " ".join(map(str, astuple(self)))


def digest_of(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


class Signer:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def sign_call(
        self, kind: Kind, hops: int, to: str, method: str, path: str, headers: Mapping[str, str], body: bytes | None
    ) -> Proof:
        """A body of None is sent as `frames`."""
        digest = STREAMED if body is None else digest_of(body)
        proof = Proof(kind, hops, int(time.time() * 1000), secrets.token_hex(16), digest, ",".join(headers), "")
        return replace(proof, mac=self._call_mac(proof, to, method, path, headers))

    def signed_headers(
        self, proof: Proof, to: str, method: str, path: str, received: Mapping[str, str]
    ) -> dict[str, str] | None:
        """None unless the proof is for this call. Its time, nonce and body are still to be checked."""
        headers = _pick(proof.header_names, received)
        return headers if hmac.compare_digest(proof.mac, self._call_mac(proof, to, method, path, headers)) else None

    def sign_reply(self, call: Proof, status: int, headers: Mapping[str, str], body: bytes) -> str:
        return f"{self._mac('reply', call.mac, status, dict(headers), digest_of(body)).hex()} {','.join(headers)};"

    def signed_reply_headers(
        self, call: Proof, signature: str, status: int, received: Mapping[str, str], body: bytes
    ) -> dict[str, str] | None:
        """None unless the signature is for this reply."""
        headers = _pick(signature.partition(" ")[2].removesuffix(";"), received)
        is_right = signature.isascii() and hmac.compare_digest(signature, self.sign_reply(call, status, headers, body))
        return headers if is_right else None

    async def frames(self, call: Proof, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """Each is a length, a MAC and that many bytes. An empty one is the last."""

        def frame(data: bytes) -> bytes:
            return len(data).to_bytes(_LENGTH_BYTES) + self._frame_mac(call, number, data) + data

        number = 0
        async for chunk in chunks:
            for start in range(0, len(chunk), MAX_FRAME_BYTES):
                yield frame(chunk[start : start + MAX_FRAME_BYTES])
                number += 1
        yield frame(b"")

    async def unframed(self, call: Proof, read_exactly: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[bytes]:
        """Gives no byte that has not been checked, and raises unless the body is whole."""
        number = 0
        try:
            while (length := int.from_bytes(await read_exactly(_LENGTH_BYTES))) <= MAX_FRAME_BYTES:
                mac, data = await read_exactly(_MAC_BYTES), await read_exactly(length)
                if not hmac.compare_digest(mac, self._frame_mac(call, number, data)):
                    break
                if not data:
                    return
                yield data
                number += 1
        except EOFError:
            raise InvalidError("the body was cut short between two nodes") from None
        raise InvalidError("the body was changed between two nodes")

    def _call_mac(self, proof: Proof, to: str, method: str, path: str, headers: Mapping[str, str]) -> str:
        fields = proof.kind, proof.hops, proof.at_ms, proof.nonce, proof.body, proof.header_names
        return self._mac("call", *fields, to, method, path, dict(headers)).hex()

    def _frame_mac(self, call: Proof, number: int, data: bytes) -> bytes:
        return self._mac("frame", call.mac, number, digest_of(data))

    def _mac(self, *fields: object) -> bytes:
        return hmac.digest(self._secret, json.dumps(fields).encode(), "sha256")


def _pick(names: str, headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in names.split(",") if name in headers}
