"""One request's way to a guest or another node, and back. Bodies are streamed both ways, and no stream times out."""

import asyncio
import json
import socket
import struct
from abc import ABC, abstractmethod
from typing import Any

from aiohttp import ClientConnectorError, ClientError, ClientResponse, ConnectionTimeoutError, web
from multidict import CIMultiDict
from yarl import URL

from agentenv_host.plugin import envd
from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.proxy import Peer, Route
from agentenv_plugins.proxy import headers, tunnel
from agentenv_plugins.proxy.target import Target


class _Exchange(ABC):
    _far_end: str
    _if_unreachable: tuple[int, str]
    _may_be_envd: bool

    def __init__(self, request: web.Request, route: Route) -> None:
        self._request = request
        self._route = route
        self._response: web.StreamResponse | None = None
        self._frames: envd.FrameSplitter | None = None

    @abstractmethod
    async def _ask(self) -> ClientResponse: ...

    async def run(self) -> web.StreamResponse:
        forwarding = asyncio.create_task(self._forward())
        status, problem = 502, ""
        try:
            outcomes: list[asyncio.Future[Any]] = [forwarding, self._route.ended]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                return forwarding.result()
        except (ClientConnectorError, ConnectionTimeoutError):
            status, problem = self._if_unreachable
        except (ClientError, ConnectionError, ValueError) as error:
            problem = f"{self._far_end} broke off its reply ({type(error).__name__})"
        finally:
            forwarding.cancel()
        return await self._fail(status, self._route.ended.result() if self._route.ended.done() else problem)

    async def _forward(self) -> web.StreamResponse:
        async with await self._ask() as reply:
            if reply.status != 101:
                return await self._stream_back(reply)
            if not headers.asks_for_websocket(self._request.headers):
                raise ValueError("an upgrade that nobody asked for would hand the guest the client's next requests")
            return await self._upgrade(reply)

    async def _send(self, url: str, crossing: CIMultiDict[str]) -> ClientResponse:
        request = self._request
        return await self._route.session.request(
            request.method,
            URL(url, encoded=True),
            headers=crossing,
            data=request.content.iter_any() if request.body_exists else None,
            allow_redirects=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def _upgrade(self, reply: ClientResponse) -> web.StreamResponse:
        response = self._response = web.StreamResponse(
            status=101, headers=headers.for_client(reply.headers, upgraded=True)
        )
        response.force_close()
        await response.prepare(self._request)
        await tunnel.splice(self._request, reply)
        return response

    async def _stream_back(self, reply: ClientResponse) -> web.StreamResponse:
        response = self._response = web.StreamResponse(status=reply.status, headers=headers.for_client(reply.headers))
        if self._may_be_envd and reply.content_type == envd.STREAM_CONTENT_TYPE:
            self._frames = envd.FrameSplitter()  # only whole frames go out, so one of ours can follow
        await response.prepare(self._request)
        async for chunk in reply.content.iter_any():
            if ready := b"".join(self._frames.feed(chunk)) if self._frames else chunk:
                await response.write(ready)
        await response.write_eof()
        return response

    async def _fail(self, status: int, message: str) -> web.StreamResponse:
        """Say so in the clearest way that is still open."""
        if self._response is None:
            return error_reply(status, message)
        transport = self._request.transport
        if transport and self._frames:
            trailer = {"error": {"code": "unavailable", "message": message}}
            await self._response.write_eof(envd.frame(trailer, envd.END_OF_STREAM))
        elif transport:
            # A reset, because some clients take a plain close for the end of the body.
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            transport.abort()
        return self._response


class GuestExchange(_Exchange):
    def __init__(self, request: web.Request, route: Route, target: Target, host: str | None) -> None:
        super().__init__(request, route)
        self._target = target
        self._headers = headers.for_guest(request.headers, host)
        self._far_end = f"the sandbox's port {target.port}"
        self._if_unreachable = 502, f"the sandbox is running, but its port is not open: {target.port}"
        self._may_be_envd = target.port == envd.PORT

    async def _ask(self) -> ClientResponse:
        try:
            return await self._send_to(self._target.port)
        except ClientConnectorError:
            # None of the body has been read yet, so the request can still go another way.
            if not (relay_port := await self._loopback_relay()):
                raise
            return await self._send_to(relay_port)

    async def _send_to(self, port: int) -> ClientResponse:
        return await self._send(f"http://{GUEST_ADDRESS}:{port}{self._target.path}", self._headers)

    async def _loopback_relay(self) -> int | None:
        """The port on which envd relays to a service that listens on the guest's loopback alone."""
        url, order = f"http://{GUEST_ADDRESS}:{envd.PORT}/loopback", {"port": self._target.port}
        control = {envd.CONTROL_HEADER: "1"}
        async with self._route.session.post(url, json=order, headers=control, allow_redirects=False) as reply:
            if reply.status != 200:
                return None
            match json.loads(await envd.read_short(reply.content.read)):
                case {"port": int(port)} if port != envd.PORT:
                    return port
            raise ValueError("envd named no port")


class PeerExchange(_Exchange):
    def __init__(self, request: web.Request, peer: Peer) -> None:
        super().__init__(request, peer.route)
        self._peer = peer
        self._far_end = f"the node at {peer.url}"
        self._if_unreachable = 503, f"{self._far_end} is not answering"
        self._may_be_envd = request.content_type == envd.STREAM_CONTENT_TYPE

    async def _ask(self) -> ClientResponse:
        url = self._peer.url + self._request.rel_url.raw_path_qs
        return await self._send(url, headers.for_peer(self._request.headers, self._peer.proof))


def error_reply(status: int, message: str, more_headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"code": status, "message": message}, status=status, headers=more_headers)
