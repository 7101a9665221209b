"""A worker's side of its channel to the agent, and to each agent after that one."""

import asyncio
import errno
import itertools
import os
import socket
from collections.abc import Callable
from functools import partial

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.plugin.proxy import Ingress
from agentenv_plugins.proxy import protocol
from agentenv_plugins.proxy.channel import Channel
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.leases import Lease, Leases, RemoteRoute
from agentenv_plugins.proxy.message import Message
from agentenv_plugins.proxy.ports import Ports
from agentenv_plugins.proxy.refusals import RefusalError
from agentenv_plugins.proxy.relay import PROOF, TOKEN

_Answer = Lease | socket.socket | Exception | None
"""None if the agent has gone, or wants the request itself."""


class AgentLink:
    def __init__(self, take_over: Callable[[protocol.Handover, socket.socket | None], None]) -> None:
        self.leases = Leases(lambda number: self.send(protocol.Release(number)))
        self.retired = asyncio.Event()
        """Set for good when the first agent stops or dies."""
        self._take_over = take_over
        self._channel: Channel | None = None
        self._takes_connections = asyncio.Event()
        self._routes: dict[int, RemoteRoute] = {}
        self._numbers = itertools.count()
        self._calls: dict[int, tuple[protocol.Ask | protocol.Dial, asyncio.Future[_Answer]]] = {}

    async def serve(self, stream: socket.socket, connections: int) -> None:
        """Until that agent has gone."""
        channel = self._channel = Channel(stream, self._receive)
        held = [(lease.number, lease.route.number, lease.sandbox_id) for lease in self.leases.held.values()]
        channel.send(protocol.Hello(connections, held))
        self._takes_connections.set()
        try:
            await asyncio.shield(channel.closed)
        finally:
            channel.close()
            self._retire()
            for number in list(self._calls):
                self._answer(number, None)

    def send(self, record: protocol.FromWorker) -> None:
        if self._channel:
            self._channel.send(record)

    async def flush(self) -> None:
        if self._channel:
            await self._channel.flush()

    async def ask(self, sandbox_id: str, port: int, request: Message) -> Lease | None:
        """A lease that is in use by the request, or None if the request must go back to the agent."""
        if self.retired.is_set():
            return None
        proof, token = request.headers.get(PROOF, b"").decode("latin-1"), request.headers.get(TOKEN, b"")
        method, path = request.method.decode(), request.path.decode()
        answer = await self._call(protocol.Ask(next(self._numbers), sandbox_id, port, method, path, proof, token))
        return answer if isinstance(answer, Lease) else None

    async def hand_back(self, client: Client) -> None:
        """While no agent runs, it waits for the next, as a new connection does in the listener's backlog."""
        await client.flush()
        while not (self._takes_connections.is_set() and self._channel):
            await self._takes_connections.wait()
        received, connection = client.detach()
        self._channel.send(protocol.Handover(received), connection)

    async def _dial(self, route: int, port: int) -> socket.socket:
        if self._channel and not self._channel.closed.done():
            answer = await self._call(protocol.Dial(next(self._numbers), route, port))
            if isinstance(answer, socket.socket):
                return answer
        raise UnavailableError("the agent is restarting", hint="try again")

    async def _call(self, question: protocol.Ask | protocol.Dial) -> _Answer:
        answered: asyncio.Future[_Answer] = asyncio.Future()
        self._calls[question.call] = question, answered
        self.send(question)
        try:
            answer = await asyncio.shield(answered)
        except asyncio.CancelledError:
            answered.add_done_callback(lambda _: self._discard(answered.result()))
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _answer(self, call: int, answer: _Answer) -> None:
        self._calls.pop(call)[1].set_result(answer)

    def _discard(self, answer: _Answer) -> None:
        if isinstance(answer, Lease):
            self.leases.finish(answer)
        elif isinstance(answer, socket.socket):
            answer.close()

    def _receive(self, record: protocol.Record, passed: socket.socket | None) -> None:
        match record:
            case protocol.Handover():
                self._take_over(record, passed)
            case protocol.Granted(call):
                self._answer(call, self._add_lease(record))
            case protocol.Refused(call, status, message, retry_after_s):
                self._answer(call, RefusalError(status, message, retry_after_s))
            case protocol.Elsewhere(call):
                self._answer(call, None)
            case protocol.Dialled(call, error):
                self._answer(call, passed or OSError(error := error or errno.EMFILE, os.strerror(error)))
            case protocol.Revoke(number) if number in self.leases.held:
                self.leases.revoke(self.leases.held[number])
            case protocol.Ended(number, reason) if route := self._routes.pop(number, None):
                self.leases.release_all(route)
                route.ended.set_result(reason)
            case protocol.Retire():
                self._retire()

    def _add_lease(self, grant: protocol.Granted) -> Lease:
        question, number = self._calls[grant.call][0], grant.route
        assert isinstance(question, protocol.Ask)
        if number not in self._routes:
            self._routes[number] = RemoteRoute(number, partial(self._dial, number), asyncio.Future())
        ingress, ports = Ingress(grant.traffic_token, grant.host_mask), Ports(grant.https_ports, grant.expose_localhost)
        self.leases.add(lease := Lease(grant.call, question.sandbox_id, self._routes[number], ingress, ports))
        if self.retired.is_set():
            self.leases.revoke(lease)
        return lease

    def _retire(self) -> None:
        self._takes_connections.clear()
        self.leases.revoke_all()
        self.retired.set()
