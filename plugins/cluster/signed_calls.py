"""Serves a signed call from another node: the handler sees only what was signed, and its reply is signed in turn."""

import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.typedefs import Handler

from agentenv_host.plugin.errors import AgentenvError, UnauthorizedError, status_of
from agentenv_host.plugin.proxy import PEER_HEADER
from agentenv_plugins.cluster.nonces import Nonces
from agentenv_plugins.cluster.peers import PROOF, REPLY_HEADERS, REPLY_SIGNATURE, has_client_certificate
from agentenv_plugins.cluster.signing import PREFIX, STREAMED, Proof, Signer, digest_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SignedCalls:
    _signer: Signer
    _nonces: Nonces
    _me: str
    _needs_certificate: bool

    async def serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Any other request is passed on as it is."""
        if not (text := request.headers.get(PEER_HEADER, "")).startswith(PREFIX):
            return await handler(request)
        try:
            proof, signed = await self._verify(request, text)
        except AgentenvError as error:
            log.warning("a call from %s to %r is refused: %s", request.remote, request.path[:200], error)
            return _error(status_of(error), str(error))
        except web.HTTPRequestEntityTooLarge as error:
            return _error(error.status, error.reason)

        # A handler may send its reply itself, and aiohttp has no public way to hold that back.
        signed._payload_writer = reply = _Buffer()
        try:
            response = await handler(signed)
        except web.HTTPException as raised:
            response = raised
        if not response.prepared:  # it may be an error, in place of a reply that was under way
            reply.chunks.clear()
        await response.prepare(signed)
        await response.write_eof()
        headers = {name: response.headers[name] for name in REPLY_HEADERS if name in response.headers}
        body = b"".join(reply.chunks)
        headers[REPLY_SIGNATURE] = self._signer.sign_reply(proof, response.status, headers, body)
        return web.Response(status=response.status, headers=headers, body=body or None)

    async def _verify(self, request: web.Request, text: str) -> tuple[Proof, web.Request]:
        if self._needs_certificate and not has_client_certificate(request):
            raise UnauthorizedError("it came without a client certificate")
        proof, path = Proof.parse(text), request.rel_url.raw_path_qs
        if not (
            proof and (headers := self._signer.signed_headers(proof, self._me, request.method, path, request.headers))
        ):
            raise UnauthorizedError("its signature is wrong")
        self._nonces.use(proof.nonce, proof.at_ms)
        signed = request.clone(headers=headers)
        if proof.body == STREAMED:  # nor is there a public way to replace a body
            signed._payload = cast(
                StreamReader, _Stream(lambda: self._signer.unframed(proof, request.content.readexactly))
            )
        elif digest_of(await signed.read()) != proof.body:
            raise UnauthorizedError("its body has been changed")
        signed[PROOF] = proof
        return proof, signed


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"code": status, "message": message}, status=status)


@dataclass(frozen=True)
class _Stream:
    """As much of a StreamReader as the routes that take a streamed body use."""

    iter_any: Callable[[], AsyncIterator[bytes]]


class _Buffer(AbstractStreamWriter):
    """Keeps a reply's body as the handler gave it."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    async def write(self, chunk: bytes | bytearray | memoryview) -> None:
        self.chunks.append(bytes(chunk))

    async def write_eof(self, chunk: bytes = b"") -> None:
        await self.write(chunk)

    async def write_headers(self, status_line: str, headers: object) -> None:
        pass

    async def drain(self) -> None:
        pass

    def enable_compression(self, encoding: str = "deflate", strategy: int | None = None) -> None:
        pass

    def enable_chunking(self) -> None:
        pass
