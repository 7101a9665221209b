"""A DNS server, over UDP and TCP, for one guest. The guest is untrusted, so its use of our resources is bounded."""

import asyncio
import logging
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode

from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.sockets import reset_on_close
from agentenv_host.plugin.tasks import Tasks

log = logging.getLogger(__name__)

MAX_QUERY_BYTES = 512
MAX_DATAGRAM_BYTES = 1232
MAX_AT_ONCE = 64
"""Concurrent UDP queries plus TCP connections. Any more are dropped, and their senders retry."""
MAX_QUERIES_PER_CONNECTION = 16
CONNECTION_LIFE_S = 30
_PLAIN_DATAGRAM_BYTES = 512
_LENGTH = struct.Struct("!H")

Answer = Callable[[dns.message.Message], Awaitable[dns.message.Message]]
"""Called only for standard queries with one question."""


class DnsServer:
    def __init__(self, address: tuple[str, int], answer: Answer) -> None:
        """Binds in the calling thread's namespace."""
        self._answer = answer
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        with ExitStack() as undo:
            self._listener = undo.enter_context(socket.create_server(address, backlog=MAX_AT_ONCE))
            self._datagrams = undo.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            self._datagrams.bind(self._listener.getsockname())
            undo.pop_all()
        self.address: tuple[str, int] = self._listener.getsockname()

    def start(self) -> None:
        for endpoint, on_ready in ((self._datagrams, self._receive), (self._listener, self._accept)):
            endpoint.setblocking(False)
            self._loop.add_reader(endpoint, on_ready)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for endpoint in (self._datagrams, self._listener):
            self._loop.remove_reader(endpoint)
            endpoint.close()

    def _receive(self) -> None:
        with suppress(OSError):
            wire, sender = self._datagrams.recvfrom(MAX_QUERY_BYTES)
            if len(self._tasks) < MAX_AT_ONCE:
                self._tasks.start(self._serve_datagram(wire, sender))

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            # Close with a reset, so that no connection outlives the VM and keeps its namespace alive.
            reset_on_close(connection)
            connection.setblocking(False)
            if len(self._tasks) < MAX_AT_ONCE:
                self._tasks.start(self._serve_connection(connection)).add_done_callback(lambda _: connection.close())
            else:
                connection.close()

    async def _serve_datagram(self, wire: bytes, sender: tuple[str, int]) -> None:
        if reply := await reply_to(wire, self._answer, is_datagram=True):
            with suppress(OSError):
                self._datagrams.sendto(reply, sender)

    async def _serve_connection(self, connection: socket.socket) -> None:
        with suppress(OSError, EOFError):
            async with asyncio.timeout(CONNECTION_LIFE_S):
                for _ in range(MAX_QUERIES_PER_CONNECTION):
                    (length,) = _LENGTH.unpack(await self._read(connection, _LENGTH.size))
                    if length > MAX_QUERY_BYTES:
                        return
                    wire = await self._read(connection, length)
                    if not (reply := await reply_to(wire, self._answer, is_datagram=False)):
                        return
                    await self._loop.sock_sendall(connection, _LENGTH.pack(len(reply)) + reply)
                await self._read(connection, 1)  # a reset now could overtake the last reply

    async def _read(self, connection: socket.socket, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := await self._loop.sock_recv(connection, count - len(data))):
                raise EOFError
            data += more
        return data


async def reply_to(wire: bytes, answer: Answer, *, is_datagram: bool) -> bytes | None:
    """None unless it is one standard query."""
    with suppress(dns.exception.DNSException):
        query = _parse(wire)
        try:
            reply = await answer(query)
        except (AgentenvError, OSError) as error:
            log.error("cannot answer a guest's DNS query: %s", error)
            reply = dns.message.make_response(query)
            reply.set_rcode(dns.rcode.SERVFAIL)
        room_bytes = min(max(query.payload, _PLAIN_DATAGRAM_BYTES), MAX_DATAGRAM_BYTES) if is_datagram else 0xFFFF
        return reply.to_wire(max_size=room_bytes, prefer_truncation=True)
    return None


def _parse(wire: bytes) -> dns.message.Message:
    query = dns.message.from_wire(wire)
    if query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        raise dns.exception.FormError
    return query
