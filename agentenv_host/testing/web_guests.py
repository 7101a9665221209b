"""Sandboxes for a proxy to reach: HTTP servers at the guests' address, each in a namespace of its own."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing

from aiohttp import web

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.proxy import Ingress, Peer, ProtocolFactory, Proxy, Route, Router
from agentenv_host.sandboxes.signatures import SignatureSearch
from agentenv_host.testing.namespaces import Namespace

PORT = 8000


class WebGuest:
    """Answers at PORT and at envd's port.

    /echo streams the body back, /socket is a WebSocket that echoes, and any other path describes the request.
    """

    route: Route

    def __init__(self, sandbox_id: str) -> None:
        self.sandbox_id = sandbox_id
        self.access_token = f"token-of-{sandbox_id}"
        self.ingress = Ingress()
        self.routes_taken = 0
        self.routes_open = 0
        self.next_transition: asyncio.Future[None] | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as undo:
            namespace = undo.enter_context(closing(Namespace.create()))
            namespace.ip(f"address add {GUEST_ADDRESS}/32 dev lo")
            runner = web.ServerRunner(web.Server(self._answer, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            undo.push_async_callback(runner.cleanup)
            for port in (PORT, envd.PORT):
                listener = namespace.socket()
                listener.bind((GUEST_ADDRESS, port))
                await web.SockSite(runner, listener).start()
            self.route, self.next_transition = Route(namespace.socket, asyncio.Future()), asyncio.Future()
            yield

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/socket":
            await (websocket := web.WebSocketResponse()).prepare(request)
            async for message in websocket:
                await websocket.send_str(message.data)
            return websocket
        if request.path == "/echo":
            await (response := web.StreamResponse()).prepare(request)
            async for chunk in request.content.iter_any():
                await response.write(chunk)
            return response
        seen = {
            "sandbox": self.sandbox_id,
            "port": request.get_extra_info("sockname")[1],
            "request": [request.method, request.raw_path, await request.text()],
            "headers": {name.lower(): value for name, value in request.headers.items()},
        }
        return web.json_response(seen, status=201, headers={"X-From-Guest": "yes"})


class WebGuestRouter(Router):
    def __init__(self, guests: Mapping[str, WebGuest]) -> None:
        self._guests = guests
        self.peers: dict[str | None, Peer] = {}
        self.asked: list[tuple[str | None, str, str, str]] = []
        """The arguments of each call of `peer_for`."""

    def signer(self, method: str, path: str) -> str | None:
        tokens = ((guest.sandbox_id, guest.access_token) for guest in self._guests.values())
        return SignatureSearch().find(tokens, method, path)

    async def peer_for(self, sandbox_id: str | None, method: str, path: str, proof: str) -> Peer | None:
        self.asked.append((sandbox_id, method, path, proof))
        return self.peers.get(sandbox_id)

    async def ingress(self, sandbox_id: str) -> Ingress:
        return self._find(sandbox_id).ingress

    @asynccontextmanager
    async def route(self, sandbox_id: str) -> AsyncIterator[Route]:
        guest = self._find(sandbox_id)
        guest.routes_taken += 1
        guest.routes_open += 1
        try:
            yield guest.route
        finally:
            guest.routes_open -= 1

    def next_transition(self, sandbox_id: str) -> asyncio.Future[None] | None:
        return self._find(sandbox_id).next_transition

    def end_routes(self) -> None:
        for guest in self._guests.values():
            if not guest.route.ended.done():
                guest.route.ended.set_result("the test is over")

    def _find(self, sandbox_id: str) -> WebGuest:
        if sandbox_id not in self._guests:
            raise NotFoundError(f"sandbox {sandbox_id} was not found")
        return self._guests[sandbox_id]


@asynccontextmanager
async def front(proxy: Proxy, router: Router, api: ProtocolFactory) -> AsyncIterator[tuple[str, int]]:
    """Has the proxy serve a port on loopback, as the agent does. Gives its address."""
    async with proxy.serving(router, api) as protocol:
        with closing(await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0)) as server:
            yield server.sockets[0].getsockname()
