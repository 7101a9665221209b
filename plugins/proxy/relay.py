"""Serves the requests of one client connection, in turn. Where each goes is up to the agent's or the worker's relay."""

import asyncio
import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from contextlib import suppress

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import AgentenvError, InvalidError
from agentenv_host.plugin.proxy import PEER_HEADER, Ingress
from agentenv_plugins.proxy import heads
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.exchange import Exchange
from agentenv_plugins.proxy.message import Message, StreamError
from agentenv_plugins.proxy.pools import Pool
from agentenv_plugins.proxy.refusals import refusal_for
from agentenv_plugins.proxy.target import Target, target_of

DRAIN_BODY_S = 10
"""How long a request body is drained after the reply. Many clients read no reply until they have sent it all."""

PROOF, TOKEN = PEER_HEADER.lower().encode(), heads.TRAFFIC_TOKEN.lower().encode()
_SCHEME_AND_HOST = re.compile(rb"\A[^/]*//[^/?]*/?")


class Relay(ABC):
    def __init__(self, client: Client) -> None:
        self._client = client

    @abstractmethod
    async def _serve(self, request: Message, target: Target | None) -> None:
        """Forwards the request, hands the connection over, or raises the AgentenvError to refuse it with."""

    async def run(self) -> None:
        """Serves requests until the connection closes, is handed over or cannot be reused."""
        client = self._client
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
                await self._serve(request, target_of(request))
            except AgentenvError as error:
                self._refuse(request, error)
            if not (request.is_complete or request.upgrades or client.transport.is_closing()):
                await self._discard_body(request)
            if not (request.is_complete and request.keep_alive):
                break

    def _forward(self, request: Message, pool: Pool, head: bytes, port: int | None = None) -> Awaitable[None]:
        self._meet_expectation(request)
        return Exchange(self._client, request, pool, port).run(head)

    def _forward_to_guest(self, request: Message, target: Target, ingress: Ingress, pool: Pool) -> Awaitable[None]:
        mask = None if target.port == envd.PORT else ingress.host_mask
        head = heads.for_guest(request, target.path, mask and mask.replace("${PORT}", str(target.port)))
        return self._forward(request, pool, head, target.port)

    def _normalise(self, request: Message) -> None:
        """Gives the request an origin-form path and a Host header."""
        if not request.path.startswith(b"/"):
            request.path = _SCHEME_AND_HOST.sub(b"/", request.path)
        if b"host" not in request.headers:
            address, port = self._client.transport.get_extra_info("sockname")[:2]
            name = f"[{address}]" if ":" in address else address
            host = request.headers[b"host"] = f"{name}:{port}".encode()
            request.lines.append((b"host", b"Host: %b\r\n" % host))

    def _meet_expectation(self, request: Message) -> None:
        """Answers `Expect: 100-continue` once, in the process that answers the request."""
        if request.headers.pop(b"expect", b"").lower() == b"100-continue" and request.is_http_1_1:
            self._client.write(heads.CONTINUE)

    async def _discard_body(self, request: Message) -> None:
        with suppress(TimeoutError, StreamError):
            async with asyncio.timeout(DRAIN_BODY_S):
                while not request.is_complete:
                    self._client.take(request)
                    await self._client.arrival()

    def _refuse(self, request: Message, error: AgentenvError) -> None:
        self._meet_expectation(request)
        refusal = refusal_for(error)
        body = json.dumps({"code": refusal.status, "message": refusal.message}).encode()
        lines = b"Content-Type: application/json\r\n" + heads.content_length(len(body))
        if refusal.retry_after_s is not None:
            lines += b"Retry-After: %d\r\n" % refusal.retry_after_s
        head = heads.for_client(Message(status=refusal.status), request, lines)
        self._client.write(head, b"" if request.method == b"HEAD" else body)
