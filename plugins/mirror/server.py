"""Answers other nodes, as a tracker and as a holder. It never fetches for them, and is never given an address."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from agentenv_host.plugin.mirror import Held
from agentenv_plugins.mirror import protocol
from agentenv_plugins.mirror.files import Setup, Status
from agentenv_plugins.mirror.tls import tls_context
from agentenv_plugins.mirror.tracker import Tracker
from agentenv_plugins.mirror.transfers import Transfers

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 32
"""At once. It bounds the memory and the descriptors of the block server that strangers can take."""
MAX_KEPT_CONNECTIONS = 64
"""Beyond that, each closes after its request, so that they do not grow in number with the cluster."""
KEEPALIVE_S = 60
BACKLOG = 1024
ACCEPT_RETRY_S = 1


class Server:
    def __init__(self, setup: Setup, tracker: Tracker, transfers: Transfers, held: Held, status: Status) -> None:
        self._setup = setup
        self._tracker = tracker
        self._transfers = transfers
        self._held = held
        self._status = status
        self._tls = tls_context(setup.identity, for_server=True)
        self._http = web.Server(self._answer, access_log=None, keepalive_timeout=KEEPALIVE_S)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        (family, *_, address), *_ = await asyncio.get_running_loop().getaddrinfo(self._setup.bind, self._setup.port)
        with socket.create_server(address, family=family, backlog=BACKLOG) as listener:
            listener.setblocking(False)
            self._status.port, turn = listener.getsockname()[1], asyncio.Lock()
            tasks = [asyncio.create_task(self._accept(listener, turn)) for _ in range(MAX_HANDSHAKES)]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                self._http.pre_shutdown()
                await self._http.shutdown(self._setup.timeout_s)

    async def _accept(self, listener: socket.socket, turn: asyncio.Lock) -> None:
        loop = asyncio.get_running_loop()
        while True:
            async with turn:  # the loop lets only one task wait on a socket
                try:
                    connection, _ = await loop.sock_accept(listener)
                except OSError as error:
                    log.warning("the mirror cannot accept a connection: %s", error)
                    await asyncio.sleep(ACCEPT_RETRY_S)
                    continue
            with suppress(OSError):  # it has gone, or lacks the cluster's secret
                await loop.connect_accepted_socket(
                    self._http, connection, ssl=self._tls, ssl_handshake_timeout=self._setup.timeout_s
                )

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        line = f"{request.method} {request.raw_path}"
        if asked := protocol.CLAIM.fullmatch(line):
            claim = self._tracker.claim(asked["key"], [int(n) for n in asked["numbers"].split(",")], asked["node"])
            response = web.Response(body=protocol.encode_claim(claim), content_type="application/json")
        elif asked := protocol.CHUNK.fullmatch(line):
            wait_s = min(int(asked["wait_ms"]) / 1000, self._setup.timeout_s)
            response = await self._chunk(asked["key"], int(asked["number"]), int(asked["ticket"]), wait_s)
        else:
            response = web.Response(status=400)
        if len(self._http.connections) > MAX_KEPT_CONNECTIONS:
            response.force_close()
        return response

    async def _chunk(self, key: str, number: int, ticket: int, wait_s: float) -> web.Response:
        chunk = None
        if transfer := self._transfers.find(key, number):
            try:
                async with asyncio.timeout(wait_s):
                    chunk = await transfer.wait(ticket)
            except TimeoutError:
                return web.Response(status=202)
        if not (chunk := chunk or await asyncio.to_thread(self._held, key, number)):
            return web.Response(status=404)
        self._status.bytes_to_peers += len(chunk)
        return web.Response(body=chunk)
