"""Routes and authorises the requests of one client connection."""

import asyncio
import hmac
import json
import re
import time
from contextlib import closing, suppress

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import AgentenvError, CapacityError, InvalidError, UnavailableError
from agentenv_host.plugin.proxy import PEER_HEADER, Ingress, ProtocolFactory, Router
from agentenv_plugins.proxy import heads
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.exchange import Exchange
from agentenv_plugins.proxy.message import Message, StreamError
from agentenv_plugins.proxy.pools import ApiPool, Pools
from agentenv_plugins.proxy.target import Target, target_of

DRAIN_BODY_S = 10
"""How long a request body is drained after the reply. Many clients read no reply until they have sent it all."""

_PROOF, _TOKEN = PEER_HEADER.lower().encode(), heads.TRAFFIC_TOKEN.lower().encode()
_SCHEME_AND_HOST = re.compile(rb"\A[^/]*//[^/?]*/?")
_ENVD_INGRESS = Ingress()


class _SignatureError(AgentenvError):
    pass


class _TokenError(AgentenvError):
    pass


_STATUSES = {InvalidError: 400, _SignatureError: 401, _TokenError: 403, CapacityError: 429, UnavailableError: 503}
"""All else is a 502, since the SDKs take any other status for an error in their own request."""


class Relay:
    def __init__(self, client: Client, router: Router, api: ProtocolFactory, pools: Pools) -> None:
        self._client = client
        self._router = router
        self._api = ApiPool(api, client)
        self._pools = pools

    async def run(self) -> None:
        """Serves requests until the connection closes or cannot be reused."""
        client = self._client
        with closing(self._api):
            while not (client.is_shutting_down or client.transport.is_closing()):
                client.idle_since = time.monotonic()
                await client.drain()
                try:
                    request = await client.next_message()
                except StreamError as error:
                    self._refuse(Message(), InvalidError(f"the request is not valid HTTP: {error}"))
                    break
                client.idle_since = None
                self._normalise(request)
                try:
                    if target := target_of(request):
                        await self._to_guest(request, target)
                    else:
                        await Exchange(client, request, self._api).run(heads.for_api(request))
                except AgentenvError as error:
                    self._refuse(request, error)
                if not (request.is_complete or request.upgrades):
                    await self._discard_body(request)
                if not (request.is_complete and request.keep_alive):
                    break

    async def _to_guest(self, request: Message, target: Target) -> None:
        client, router = self._client, self._router
        sandbox_id, port, guests_path = target
        method, path = request.method.decode(), request.path.decode()
        if sandbox_id is None:
            sandbox_id = router.signer(method, path)
        if peer := await router.peer_for(sandbox_id, method, path, request.headers.get(_PROOF, b"").decode("latin-1")):
            await Exchange(client, request, self._pools.of_peer(peer), port).run(heads.for_peer(request, peer.proof))
            return
        if sandbox_id is None:
            raise _SignatureError("the signature is wrong, or its sandbox is gone")

        ingress = _ENVD_INGRESS if port == envd.PORT else await router.ingress(sandbox_id)
        token = ingress.traffic_token
        if token and not hmac.compare_digest(request.headers.get(_TOKEN, b""), token.encode()):
            raise _TokenError(f"the sandbox's ports are private, and {heads.TRAFFIC_TOKEN} is not its token")
        host = ingress.host_mask and ingress.host_mask.replace("${PORT}", str(port))
        async with router.route(sandbox_id) as route:
            pool = self._pools.of_guest(route, port)
            await Exchange(client, request, pool, port).run(heads.for_guest(request, guests_path, host))

    def _normalise(self, request: Message) -> None:
        """Normalises the request: an origin-form path, a Host header, and `Expect: 100-continue` answered here."""
        if not request.path.startswith(b"/"):
            request.path = _SCHEME_AND_HOST.sub(b"/", request.path)
        if b"host" not in request.headers:
            address, port = self._client.transport.get_extra_info("sockname")[:2]
            name = f"[{address}]" if ":" in address else address
            host = request.headers[b"host"] = f"{name}:{port}".encode()
            request.lines.append((b"host", b"Host: %b\r\n" % host))
        if request.is_http_1_1 and request.headers.get(b"expect", b"").lower() == b"100-continue":
            self._client.write(heads.CONTINUE)

    async def _discard_body(self, request: Message) -> None:
        with suppress(TimeoutError, StreamError):
            async with asyncio.timeout(DRAIN_BODY_S):
                while not request.is_complete:
                    self._client.take(request)
                    await self._client.arrival()

    def _refuse(self, request: Message, error: AgentenvError) -> None:
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 502)
        body = json.dumps({"code": status, "message": str(error)}).encode()
        lines = b"Content-Type: application/json\r\n" + heads.content_length(len(body))
        if isinstance(error, CapacityError):
            lines += b"Retry-After: %d\r\n" % error.retry_after_s
        head = heads.for_client(Message(status=status), request, lines)
        self._client.write(head, b"" if request.method == b"HEAD" else body)
