"""The suite for proxy providers. Its requests name their targets as the E2B SDKs do. It needs iproute2."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

import pytest
import pytest_asyncio
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout, TCPConnector, web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from agentenv_host.plugin import envd
from agentenv_host.plugin.proxy import PEER_HEADER, Ingress, Peer, Proxy
from agentenv_host.testing.hosts import TIMEOUT_SCALE
from agentenv_host.testing.provider import ProviderSuite
from agentenv_host.testing.web_guests import PORT, WebGuest, WebGuestRouter, front

FIRST, SECOND, ABSENT = "a" * 20, "b" * 20, "c" * 20
FROM_THE_API = 418
TRAFFIC_TOKEN = "E2B-Traffic-Access-Token"

Guests = dict[str, WebGuest]


def to(sandbox_id: str, port: int = PORT) -> dict[str, str]:
    return {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(port)}


class ProxySuite(ProviderSuite[Proxy]):
    @pytest_asyncio.fixture
    async def guests(self) -> AsyncIterator[Guests]:
        guests = {sandbox_id: WebGuest(sandbox_id) for sandbox_id in (FIRST, SECOND)}
        async with AsyncExitStack() as undo:
            for guest in guests.values():
                await undo.enter_async_context(guest.running())
            yield guests

    @pytest.fixture
    def router(self, guests: Guests) -> WebGuestRouter:
        return WebGuestRouter(guests)

    @pytest.fixture
    def waiting(self) -> list[str]:
        """Has an entry for each request to /wait that the API holds. It never answers those."""
        return []

    @pytest_asyncio.fixture
    async def client(self, provider: Proxy, router: WebGuestRouter, waiting: list[str]) -> AsyncIterator[ClientSession]:
        """It has one connection at a time."""

        async def api(request: web.BaseRequest) -> web.StreamResponse:
            if request.path == "/wait":
                waiting.append(request.path)
                try:
                    await asyncio.Future()
                finally:
                    waiting.pop()
            seen = [request.raw_path, request.headers.get("X-API-Key"), request.get_extra_info("peername")]
            return web.json_response(seen, status=FROM_THE_API)

        timeout = ClientTimeout(self.patience_s * TIMEOUT_SCALE)
        async with (
            front(provider, router, web.Server(api, handler_cancellation=True)) as (address, port),
            ClientSession(f"http://{address}:{port}", timeout=timeout, connector=TCPConnector(limit=1)) as client,
        ):
            yield client
            router.end_routes()  # or a proxy might rightly leave a process behind, for the streams still open

    async def test_one_connection_reaches_the_api_and_each_guest(self, client: ClientSession) -> None:
        origins = set()
        for path in ("/health", "/sandboxes", f"/sandboxes/{FIRST}", "/plugins/some/route"):
            async with client.get(path, headers={"X-API-Key": "key"}) as reply:
                assert reply.status == FROM_THE_API, path
                *seen, origin = await reply.json()
                assert seen == [path, "key"]
                origins.add(tuple(origin))
            for sandbox_id in (FIRST, SECOND):
                assert (await _seen(await client.get(path, headers=to(sandbox_id))))["sandbox"] == sandbox_id
        assert [address for address, _ in origins] == ["127.0.0.1"]

    async def test_a_client_that_leaves_releases_the_api_and_its_route(
        self, client: ClientSession, guests: Guests, waiting: list[str]
    ) -> None:
        async def is_held() -> bool:
            return bool(waiting or guests[FIRST].routes_open)

        async def is_free() -> bool:
            return not await is_held()

        asking = asyncio.ensure_future(client.get("/wait"))
        await self.until(is_held, "the request reaches the API")
        asking.cancel()
        await self.until(is_free, "the API's handler is cancelled")
        (await self._open_echo(client, asyncio.Queue())).close()
        await self.until(is_free, "the route is given back")

    async def test_headers_a_host_name_or_a_signature_pick_the_guest(
        self, client: ClientSession, guests: Guests
    ) -> None:
        digest = hashlib.sha256(f"/file:read:user:{guests[SECOND].access_token}".encode()).digest()
        signed = {"path": "/file", "username": "user", "signature": f"v1_{base64.b64encode(digest).decode()[:-1]}"}
        seen = [
            await _seen(await client.get("/", headers=to(FIRST))),
            await _seen(await client.get("/", headers=to(FIRST, envd.PORT))),
            await _seen(await client.get("/", headers={"Host": f"{PORT}-{SECOND}.sandbox.invalid"})),
            await _seen(await client.get("/files", params=signed)),
        ]
        targets = [(each["sandbox"], each["port"]) for each in seen]
        assert targets == [(FIRST, PORT), (FIRST, envd.PORT), (SECOND, PORT), (SECOND, envd.PORT)]

    async def test_a_request_and_its_reply_cross_unchanged(self, client: ClientSession) -> None:
        path = "/a%2Fb/%7E?x=%20&x=2"
        reply = await client.put(URL(path, encoded=True), data="body", headers=to(FIRST) | {"X-Mine": "1"})
        seen = await _seen(reply)
        assert seen["request"] == ["PUT", path, "body"]
        assert (seen["headers"].get("x-mine"), reply.headers.get("X-From-Guest")) == ("1", "yes")

    async def test_no_guest_sees_the_control_header_or_the_api_key(self, client: ClientSession) -> None:
        secrets = {envd.CONTROL_HEADER: "1", "X-API-Key": "key", PEER_HEADER: "proof"}
        for port in (PORT, envd.PORT):
            seen = await _seen(await client.get("/", headers=to(FIRST, port) | secrets))
            assert not seen["headers"].keys() & {name.lower() for name in secrets}

    async def test_private_ports_need_their_token_before_anything_is_woken(
        self, client: ClientSession, guests: Guests
    ) -> None:
        guests[FIRST].ingress = Ingress(traffic_token="right")
        for token in ({}, {TRAFFIC_TOKEN: "wrong"}):
            async with client.get("/", headers=to(FIRST) | token) as reply:
                assert reply.status == 403
        assert guests[FIRST].routes_taken == 0
        await _seen(await client.get("/", headers=to(FIRST) | {TRAFFIC_TOKEN: "right"}))
        await _seen(await client.get("/", headers=to(FIRST, envd.PORT)))

    async def test_the_guest_sees_the_host_mask(self, client: ClientSession, guests: Guests) -> None:
        guests[FIRST].ingress = Ingress(host_mask="localhost:${PORT}")
        assert (await _seen(await client.get("/", headers=to(FIRST))))["headers"]["host"] == f"localhost:{PORT}"

    async def test_an_absent_sandbox_or_a_closed_port_is_a_502(self, client: ClientSession) -> None:
        """The SDKs take that status, and no other, to mean that the sandbox is gone."""
        for target in (to(ABSENT), to(ABSENT, envd.PORT), to(FIRST, PORT + 1)):
            async with client.get("/", headers=target) as reply:
                assert reply.status == 502, target

    async def test_bodies_stream_both_ways_and_hold_the_route_meanwhile(
        self, client: ClientSession, guests: Guests
    ) -> None:
        async def route_is_free() -> bool:
            return not guests[FIRST].routes_open

        more = asyncio.Queue[bytes]()
        async with await self._open_echo(client, more) as reply:
            assert guests[FIRST].routes_open == 1
            more.put_nowait(b"second")
            more.put_nowait(b"")
            assert await reply.read() == b"second"
        await self.until(route_is_free, "the route is given back")

    async def test_a_stream_breaks_when_its_vm_stops(self, client: ClientSession, guests: Guests) -> None:
        async with await self._open_echo(client, asyncio.Queue()) as reply:
            guests[FIRST].route.ended.set_result("the sandbox was killed")
            with pytest.raises(ClientError):  # or the client would take what it has for the whole
                await self.in_time(reply.read(), "the stream ends")

    async def test_a_websocket_crosses(self, client: ClientSession) -> None:
        async with client.ws_connect("/socket", headers=to(FIRST)) as websocket:
            await websocket.send_str("there and back")
            assert await self.in_time(websocket.receive_str(), "an echo") == "there and back"

    async def test_it_forwards_to_a_peer_all_but_the_api_key(
        self, client: ClientSession, router: WebGuestRouter
    ) -> None:
        async def as_the_peer(request: web.BaseRequest) -> web.StreamResponse:
            seen = [request.headers.getall(name, []) for name in (PEER_HEADER, TRAFFIC_TOKEN, "X-API-Key")]
            return web.json_response([request.raw_path, await request.text(), *seen])

        async def connect(protocol: asyncio.Protocol) -> None:
            await asyncio.get_running_loop().create_connection(lambda: protocol, "127.0.0.1", port)

        headers = to(ABSENT) | {TRAFFIC_TOKEN: "token", "X-API-Key": "key", PEER_HEADER: "theirs"}
        async with RawTestServer(as_the_peer) as peer:
            port = peer.port or 0
            router.peers[ABSENT] = router.peers[None] = Peer(
                f"http://127.0.0.1:{port}", connect, asyncio.Future(), "ours"
            )
            reply = await client.put("/a?b=c", data="body", headers=headers)
            assert await reply.json() == ["/a?b=c", "body", ["ours"], ["token"], []]
            assert (await (await client.get("/files?signature=x")).json())[0] == "/files?signature=x"
        assert router.asked == [(ABSENT, "PUT", "/a?b=c", "theirs"), (None, "GET", "/files?signature=x", "")]
        async with client.get("/", headers=headers) as reply:
            assert reply.status == 503

    async def _open_echo(self, client: ClientSession, more: asyncio.Queue[bytes]) -> ClientResponse:
        """A request whose body has begun, and has come back that far. An empty chunk in `more` ends it."""

        async def body() -> AsyncIterator[bytes]:
            yield b"first"
            while chunk := await more.get():
                yield chunk

        reply = await self.in_time(client.post("/echo", data=body(), headers=to(FIRST)), "the reply begins")
        assert await self.in_time(reply.content.readexactly(5), "the first chunk comes back") == b"first"
        return reply


async def _seen(reply: ClientResponse) -> Any:
    """The request as its guest describes it."""
    async with reply:
        assert reply.status == 201, await reply.text()
        return await reply.json()
