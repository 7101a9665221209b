"""One request's way to a guest and back. Bodies are streamed in both directions, and no stream times out."""

import asyncio
import hmac
import json
import socket
import struct
from typing import Any

from aiohttp import ClientConnectorError, ClientError, ClientResponse, web
from yarl import URL

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import AgentenvError, CapacityError, InvalidError
from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.proxy import Ingress, Proxy, Route, Router
from agentenv_plugins.proxy import headers, tunnel
from agentenv_plugins.proxy.target import Target, UnknownSignatureError, is_for_a_guest, target_of


class HttpProxy(Proxy):
    name = "http"

    def claims(self, request: web.Request) -> bool:
        return is_for_a_guest(request)

    async def relay(self, request: web.Request, router: Router) -> web.StreamResponse:
        try:
            target = target_of(request, router.access_tokens())
            ingress = Ingress() if target.port == envd.PORT else await router.ingress(target.sandbox_id)
            given = request.headers.get(headers.TRAFFIC_TOKEN, "").encode(errors="surrogateescape")
            if ingress.traffic_token and not hmac.compare_digest(given, ingress.traffic_token.encode()):
                return _error(403, f"the sandbox's ports are private, and {headers.TRAFFIC_TOKEN} is not its token")
            host = ingress.host_mask and ingress.host_mask.replace("${PORT}", str(target.port))
            async with router.route(target.sandbox_id) as route:
                return await _Exchange(request, route, target, host).run()
        except UnknownSignatureError as error:
            return _error(401, str(error))
        except InvalidError as error:
            return _error(400, str(error))
        except CapacityError as error:
            return _error(429, str(error), {"Retry-After": str(error.retry_after_s)})
        except AgentenvError as error:
            return _error(502, str(error))  # the SDKs take any other status for a fault of their own


class _Exchange:
    def __init__(self, request: web.Request, route: Route, target: Target, host: str | None) -> None:
        self._request = request
        self._route = route
        self._target = target
        self._host = host
        self._response: web.StreamResponse | None = None
        self._frames: envd.FrameSplitter | None = None

    async def run(self) -> web.StreamResponse:
        forwarding = asyncio.create_task(self._forward())
        try:
            outcomes: list[asyncio.Future[Any]] = [forwarding, self._route.ended]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                return forwarding.result()
            problem = ""
        except ClientConnectorError:
            problem = f"the sandbox is running, but its port is not open: {self._target.port}"
        except (ClientError, ConnectionError, ValueError) as error:
            problem = f"the sandbox's port {self._target.port} broke off its reply ({type(error).__name__})"
        finally:
            forwarding.cancel()
        return await self._fail(self._route.ended.result() if self._route.ended.done() else problem)

    async def _forward(self) -> web.StreamResponse:
        try:
            reply = await self._send(self._target.port)
        except ClientConnectorError:
            # None of the body has been read yet, so the request can still go another way.
            if not (relay_port := await self._loopback_relay()):
                raise
            reply = await self._send(relay_port)
        async with reply:
            if reply.status != 101:
                return await self._stream_back(reply)
            if not headers.asks_for_websocket(self._request.headers):
                raise ValueError("an upgrade that nobody asked for would hand the guest the client's next requests")
            return await self._upgrade(reply)

    async def _send(self, port: int) -> ClientResponse:
        request = self._request
        return await self._route.session.request(
            request.method,
            URL(f"http://{GUEST_ADDRESS}:{port}{self._target.path}", encoded=True),
            headers=headers.for_guest(request.headers, self._host),
            data=request.content.iter_any() if request.body_exists else None,
            allow_redirects=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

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
        if self._target.port == envd.PORT and reply.content_type == envd.STREAM_CONTENT_TYPE:
            self._frames = envd.FrameSplitter()  # only whole frames go out, so one of ours can follow
        await response.prepare(self._request)
        async for chunk in reply.content.iter_any():
            if ready := b"".join(self._frames.feed(chunk)) if self._frames else chunk:
                await response.write(ready)
        await response.write_eof()
        return response

    async def _fail(self, message: str) -> web.StreamResponse:
        """Say so in the clearest way that is still open."""
        if self._response is None:
            return _error(502, message)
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


def _error(status: int, message: str, more_headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"code": status, "message": message}, status=status, headers=more_headers)
