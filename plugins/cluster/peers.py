"""HTTP calls between nodes, which are signed as `signing` says.

A *short proof* covers only a call's node, URL and caller. It is all that a node of the first release knows. It also
goes with a request that is relayed to a guest, where it only counts the hops, and is not valid for the API.
"""

import asyncio
import hmac
import json
import re
import time
from collections.abc import AsyncIterable, Mapping, Sequence
from typing import Any, cast
from urllib.parse import quote, unquote

import aiohttp
from aiohttp import web
from yarl import URL

from agentenv_host.plugin.callers import ADMINISTRATOR, Caller, current_caller
from agentenv_host.plugin.envd import MAX_HEADER_BYTES
from agentenv_host.plugin.errors import HostError, UnavailableError
from agentenv_host.plugin.idempotency import KEY_HEADER, REPLAYED_HEADER
from agentenv_host.plugin.pages import NEXT_TOKEN
from agentenv_host.plugin.proxy import PEER_HEADER, Peer
from agentenv_plugins.cluster.keepalive import enable_keepalive, keepalive_connector
from agentenv_plugins.cluster.nonces import MAX_CLOCK_SKEW_S
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.settings import ClusterSettings
from agentenv_plugins.cluster.signing import Kind, Proof, Signer
from agentenv_plugins.cluster.view import View

MAX_HOPS = 4
AS_CLIENT_HEADER = "Agentenv-As-Client"
"""Marks a plugin's call, for which no node has been picked yet. It is not relayed."""
CALLER_HEADER = "Agentenv-Caller"
"""Left out for the administrator. So a node of the first release, which knows no teams, accepts no other's proof."""
REPLY_SIGNATURE = "Agentenv-Signature"
PROOF = web.RequestKey("proof", Proof)
"""Of a request that has been verified."""
_SHORT_PROOF = re.compile(r"([1-9]) ([0-9]{1,12}) ([0-9a-f]{64})")
REPLY_HEADERS = ("Allow", "Content-Type", "Retry-After", "Server-Timing", NEXT_TOKEN, REPLAYED_HEADER)


class BrokenOffError(HostError):
    """The other node may have carried the request out."""


class Peers:
    def __init__(self, settings: ClusterSettings, timeout_scale: float, view: View, node_id: str) -> None:
        self._secret = settings.secret.get_secret_value().encode() if settings.secret else b""
        self.signer = Signer(self._secret)
        self._is_mutual = settings.mutual_tls
        self._timeout_s = settings.timeout_s * timeout_scale
        self._view = view
        self._me = node_id
        self._tls, self._silence_s = settings.tls(for_etcd=False), 2 * settings.lost_after_s
        self._session = aiohttp.ClientSession(
            connector=keepalive_connector(self._tls, self._silence_s),
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    def hops(self, request: web.Request) -> int:
        """How many nodes have relayed this API request. Zero unless its proof is valid."""
        if verified := request.get(PROOF):
            return verified.hops if verified.kind == "api" else 0
        proof, caller = request.headers.get(PEER_HEADER, ""), request.headers.get(CALLER_HEADER, "")
        if not (proof and self._takes_short_proof(request)):
            return 0
        return self.hops_of(proof, "api", request.method, request.rel_url.raw_path_qs, caller)

    def _takes_short_proof(self, request: web.Request) -> bool:
        """Until this node has reached etcd, it cannot know that no member needs that."""
        if self._is_mutual and not has_client_certificate(request):
            return False
        return not self._view.is_loaded or self._view.has_released_member

    def hops_of(self, proof: str, kind: Kind, method: str, path: str, caller: str = "") -> int:
        if not (parts := _SHORT_PROOF.fullmatch(proof)):
            return 0
        hops, at = int(parts[1]), int(parts[2])
        expected = self._short_proof(kind, self._me, method, path, hops, caller, at)
        return hops if hmac.compare_digest(proof, expected) and abs(time.time() - at) <= MAX_CLOCK_SKEW_S else 0

    def proxy_peer(self, member: Member, method: str, path: str, hops: int) -> Peer:
        """The connection and proof with which the proxy relays a guest request, already relayed `hops` times."""

        url = URL(self._url_of(member))

        async def connect(protocol: asyncio.Protocol) -> None:
            async with asyncio.timeout(self._timeout_s):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: protocol,
                    url.raw_host or "",
                    url.port or 0,
                    ssl=self._tls if url.scheme == "https" else None,
                )
            enable_keepalive(transport.get_extra_info("socket"), self._silence_s)

        proof = self._short_proof("open", member.id, method, path, _add_hop(hops))
        return Peer(member.url, connect, self._view.departure(member.id), proof)

    async def stream(self, member: Member, request: web.Request, kind: Kind) -> web.Response:
        """Relays an upload, whose body may be of any size. One that came without the API key must be "open"."""
        return await self.send(member, request.method, request.rel_url.raw_path_qs, request.content, {}, kind=kind)

    async def relay(self, member: Member, request: web.Request, headers: Mapping[str, str] = {}) -> web.Response:
        """Relays an API request. Its body is buffered, so it can be retried."""
        origin = {"Host": request.host, "X-Forwarded-Proto": request.headers.get("X-Forwarded-Proto", request.scheme)}
        if KEY_HEADER in request.headers:
            origin[KEY_HEADER] = relayed_key(request.headers.getall(KEY_HEADER))
        path, body = request.rel_url.raw_path_qs, await request.read()
        return await self.send(member, request.method, path, body, origin | dict(headers), _add_hop(self.hops(request)))

    async def ask(self, member: Member, method: str, path: str, body: Any = None) -> web.Response:
        """A quick, idempotent call, with a timeout."""
        content = b"" if body is None else json.dumps(body).encode()
        try:
            async with asyncio.timeout(self._timeout_s):
                return await self.send(member, method, path, content, {})
        except (TimeoutError, BrokenOffError):
            raise _not_answering(member) from None

    async def send(
        self,
        member: Member,
        method: str,
        path: str,
        body: bytes | aiohttp.StreamReader,
        headers: Mapping[str, str],
        hops: int = 1,
        kind: Kind = "api",
    ) -> web.Response:
        """UnavailableError means that the request was not delivered."""

        caller = _encode(current_caller()) if kind == "api" else ""
        url = URL(self._url_of(member) + path, encoded=True)
        given = {"Host": url.raw_authority, **headers} | ({CALLER_HEADER: caller} if caller else {})

        async def exchange() -> web.Response:
            proof, data = None, cast(bytes | AsyncIterable[bytes], body)
            if member.runs_first_release:
                text = self._short_proof(kind, member.id, method, path, hops, caller)
            else:
                whole = body if isinstance(body, bytes) else None
                text = str(proof := self.signer.sign_call(kind, hops, member.id, method, path, given, whole))
                data = body if isinstance(body, bytes) else self.signer.frames(proof, body.iter_any())
            signed = given | {PEER_HEADER: text}
            async with self._session.request(method, url, data=data, headers=signed, allow_redirects=False) as reply:
                return self._checked(member, proof, reply, await reply.read())

        asking = asyncio.create_task(exchange())
        try:
            outcomes: list[asyncio.Future[Any]] = [asking, self._view.departure(member.id)]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not asking.done():
                raise BrokenOffError(f"node {member.id} was lost during the call")
            return asking.result()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise _not_answering(member) from None
        except aiohttp.ClientError as error:
            raise BrokenOffError(f"node {member.id} broke off the call ({type(error).__name__})") from error
        finally:
            asking.cancel()

    def _checked(self, member: Member, proof: Proof | None, reply: aiohttp.ClientResponse, body: bytes) -> web.Response:
        if reply.status == 401:
            hint = "its log says why; all nodes need the same cluster.secret, and clocks that roughly agree"
            raise UnavailableError(f"node {member.id} does not accept this node's proof", hint=hint)
        headers: Mapping[str, str] | None = reply.headers
        if proof:
            signature = reply.headers.get(REPLY_SIGNATURE, "")
            headers = self.signer.signed_reply_headers(proof, signature, reply.status, reply.headers, body)
        if headers is None:
            raise BrokenOffError(f"the reply from node {member.id}, with status {reply.status}, is not signed by it")
        kept = {name: headers[name] for name in REPLY_HEADERS if name in headers}
        return web.Response(status=reply.status, body=body or None, headers=kept)

    def _url_of(self, member: Member) -> str:
        if self._is_mutual and not member.url.startswith("https:"):
            raise UnavailableError(f"node {member.id} is at {member.url}, and cluster.mutual_tls needs https")
        return member.url

    def _short_proof(
        self, kind: Kind, to: str, method: str, path: str, hops: int, caller: str = "", at: int | None = None
    ) -> str:
        start = f"{hops} {int(time.time()) if at is None else at}"
        signed = f"{start} {kind}{caller and f'({caller})'} {to} {method} {path}".encode(errors="surrogateescape")
        return f"{start} {hmac.new(self._secret, signed, 'sha256').hexdigest()}"


def has_client_certificate(request: web.Request) -> bool:
    """One that TLS has verified against `agent.tls.client_authority`."""
    return bool(request.get_extra_info("peercert"))


def relayed_key(given: Sequence[str]) -> str:
    """A valid one is unchanged, or a retry through another node would count as new. An empty one is invalid too."""
    key = "\n".join(given)
    return key if key.isascii() and key.isprintable() else ""


def _encode(caller: Caller) -> str:
    return "" if caller == ADMINISTRATOR else quote(json.dumps([caller.team, caller.is_admin, caller.name]))


def caller_of(request: web.Request) -> Caller:
    """Of a request whose proof is valid."""
    return Caller(*json.loads(unquote(text))) if (text := request.headers.get(CALLER_HEADER)) else ADMINISTRATOR


def json_of(response: web.StreamResponse) -> Any:
    assert isinstance(response, web.Response)
    assert isinstance(response.body, bytes)
    return json.loads(response.body)


def _add_hop(hops: int) -> int:
    if hops >= MAX_HOPS:
        raise UnavailableError("the sandbox is moving between nodes", hint="try again")
    return hops + 1


def _not_answering(member: Member) -> UnavailableError:
    return UnavailableError(f"node {member.id} at {member.url} is not answering")
