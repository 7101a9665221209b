"""One request's way to a guest and back. Bodies are streamed in both directions, and no stream times out."""

import asyncio
import socket
import struct
from typing import Any

from aiohttp import ClientConnectorError, ClientError, ClientResponse, web
from yarl import URL

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import AgentenvError, InvalidError
from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.proxy import Proxy, Route, Router
from agentenv_plugins.proxy import headers


class HttpProxy(Proxy):
    name = "http"

    def claims(self, request: web.Request) -> bool:
        return headers.SANDBOX_ID in request.headers

    async def relay(self, request: web.Request, router: Router) -> web.StreamResponse:
        try:
            port = headers.target_port(request.headers)
            route = await router(request.headers[headers.SANDBOX_ID])
        except InvalidError as error:
            return _error(400, str(error))
        except AgentenvError as error:
            return _error(502, str(error))  # the SDKs take any other status for a fault of their own
        return await _Exchange(request, route, port).run()


class _Exchange:
    def __init__(self, request: web.Request, route: Route, port: int) -> None:
        self._request = request
        self._route = route
        self._port = port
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
            problem = f"the sandbox is running, but its port is not open: {self._port}"
        except (ClientError, ConnectionError, ValueError) as error:
            problem = f"the sandbox's port {self._port} broke off its reply ({type(error).__name__})"
        finally:
            forwarding.cancel()
        return await self._fail(self._route.ended.result() if self._route.ended.done() else problem)

    async def _forward(self) -> web.StreamResponse:
        request = self._request
        origin = f"http://{GUEST_ADDRESS}:{self._port}"
        async with self._route.session.request(
            request.method,
            URL(origin + request.rel_url.raw_path_qs, encoded=True),
            headers=headers.for_guest(request.headers),
            data=request.content.iter_any() if request.body_exists else None,
            allow_redirects=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        ) as reply:
            return await self._stream_back(reply)

    async def _stream_back(self, reply: ClientResponse) -> web.StreamResponse:
        response = self._response = web.StreamResponse(status=reply.status, headers=headers.for_client(reply.headers))
        if self._port == envd.PORT and reply.content_type == envd.STREAM_CONTENT_TYPE:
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


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"code": status, "message": message}, status=status)
