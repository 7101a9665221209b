"""HTTP calls between nodes. Each carries a proof: an HMAC, keyed by the cluster's secret, of its node, URL and caller.

Anyone can have a node relay a request to a guest, so the proof of such a request is not valid for the API.
"""

import asyncio
import hmac
import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal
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
from agentenv_plugins.cluster.schema import Member
from agentenv_plugins.cluster.settings import ClusterSettings
from agentenv_plugins.cluster.view import View

MAX_CLOCK_SKEW_S = 120
MAX_HOPS = 4
AS_CLIENT_HEADER = "Agentenv-As-Client"
"""Marks a plugin's call, for which no node has been picked yet. It is not relayed."""
CALLER_HEADER = "Agentenv-Caller"
"""Left out for the administrator. So a node of the first release, which knows no teams, accepts no other's proof."""
_PROOF = re.compile(r"([1-9]) ([0-9]{1,12}) ([0-9a-f]{64})")
_REPLY_HEADERS = ("Allow", "Content-Type", "Retry-After", "Server-Timing", NEXT_TOKEN, REPLAYED_HEADER)

Kind = Literal["api", "open"]


class BrokenOffError(HostError):
    """The other node may have carried the request out."""


class Peers:
    def __init__(self, settings: ClusterSettings, timeout_scale: float, view: View, node_id: str) -> None:
        self._secret = settings.secret.get_secret_value().encode() if settings.secret else b""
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
        proof, caller = request.headers.get(PEER_HEADER, ""), request.headers.get(CALLER_HEADER, "")
        return self.hops_of(proof, "api", request.method, request.rel_url.raw_path_qs, caller)

    def hops_of(self, proof: str, kind: Kind, method: str, path: str, caller: str = "") -> int:
        if not (parts := _PROOF.fullmatch(proof)):
            return 0
        hops, at = int(parts[1]), int(parts[2])
        expected = self._proof(kind, self._me, method, path, hops, caller, at)
        return hops if hmac.compare_digest(proof, expected) and abs(time.time() - at) <= MAX_CLOCK_SKEW_S else 0

    def proxy_peer(self, member: Member, method: str, path: str, hops: int) -> Peer:
        """The connection and proof with which the proxy relays a guest request, already relayed `hops` times."""

        async def connect(protocol: asyncio.Protocol) -> None:
            url = URL(member.url)
            async with asyncio.timeout(self._timeout_s):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: protocol,
                    url.raw_host or "",
                    url.port or 0,
                    ssl=self._tls if url.scheme == "https" else None,
                )
            enable_keepalive(transport.get_extra_info("socket"), self._silence_s)

        proof = self._proof("open", member.id, method, path, _add_hop(hops))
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

        async def exchange() -> web.Response:
            caller = _encode(current_caller()) if kind == "api" else ""
            signed = {**headers, PEER_HEADER: self._proof(kind, member.id, method, path, hops, caller)}
            signed |= {CALLER_HEADER: caller} if caller else {}
            url = URL(member.url + path, encoded=True)
            async with self._session.request(method, url, data=body, headers=signed, allow_redirects=False) as reply:
                kept = {name: reply.headers[name] for name in _REPLY_HEADERS if name in reply.headers}
                return web.Response(status=reply.status, body=await reply.read() or None, headers=kept)

        asking = asyncio.create_task(exchange())
        try:
            outcomes: list[asyncio.Future[Any]] = [asking, self._view.departure(member.id)]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not asking.done():
                raise BrokenOffError(f"node {member.id} was lost during the call")
            response = asking.result()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise _not_answering(member) from None
        except aiohttp.ClientError as error:
            raise BrokenOffError(f"node {member.id} broke off the call ({type(error).__name__})") from error
        finally:
            asking.cancel()
        if response.status == 401:
            hint = "all nodes need the same cluster.secret, and clocks that roughly agree"
            raise UnavailableError(f"node {member.id} does not accept this node's proof", hint=hint)
        return response

    def _proof(
        self, kind: Kind, to: str, method: str, path: str, hops: int, caller: str = "", at: int | None = None
    ) -> str:
        start = f"{hops} {int(time.time()) if at is None else at}"
        signed = f"{start} {kind}{caller and f'({caller})'} {to} {method} {path}".encode(errors="surrogateescape")
        return f"{start} {hmac.new(self._secret, signed, 'sha256').hexdigest()}"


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
