"""The agent's workers: starts them as they are needed, shares connections among them, and adopts earlier agents'."""

import asyncio
import contextvars
import itertools
import logging
import shutil
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from agentenv_host.plugin.errors import AgentenvError, HostError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.proxy import Router
from agentenv_host.plugin.supervisor import Program
from agentenv_plugins.proxy import protocol
from agentenv_plugins.proxy.clients import Clients
from agentenv_plugins.proxy.connection import Client
from agentenv_plugins.proxy.message import StreamError
from agentenv_plugins.proxy.worker_link import WorkerLink

log = logging.getLogger(__name__)

GREETING_TIMEOUT_S = 10
RETRY_S = 30
"""How long after a worker has failed to start no other is tried."""


@dataclass(eq=False)
class _Worker:
    number: int
    is_adopted: bool
    """It finishes an earlier agent's requests, and is given no connection."""
    connections: int = 0
    link: WorkerLink | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """It has a link, or never will."""
    is_left_running: bool = False

    @property
    def is_alive(self) -> bool:
        return not (self.link.channel.closed.done() if self.link else self.settled.is_set())


class Workers:
    def __init__(self, host: Host, most: int, router: Router, clients: Clients) -> None:
        self._host = host
        self._most = most
        self._router = router
        self._clients = clients
        self._folder = host.runtime / "proxy"
        self._tasks: dict[_Worker, asyncio.Task[None]] = {}
        self._is_retired = False
        self._retry_at = 0.0

    async def adopt(self) -> None:
        """Call before the API is served, or a sandbox could get another VM while a stream to its old one is unknown."""
        self._folder.mkdir(exist_ok=True)
        for worker in [self._add(int(path.name), is_adopted=True) for path in self._folder.iterdir()]:
            await worker.settled.wait()

    async def hand_over(self, client: Client, signer: str | None) -> bool:
        """Gives the connection to a worker, which reads its request anew. False if the agent must serve it."""
        if client.is_encrypted or not (worker := self._choose()):
            return False
        worker.connections += 1
        try:
            await worker.settled.wait()
            await client.flush()
            if self._is_retired or not (worker.link and worker.is_alive):
                return False
            try:
                received, connection = client.detach()
            except (StreamError, OSError):  # bad HTTP or no descriptor left, which the agent's own attempt reports
                return False
            worker.link.channel.send(protocol.Handover(received, signer), connection)
            worker.connections += 1
            return True
        finally:
            worker.connections -= 1

    def retire(self) -> None:
        """From here the workers only finish what they have begun."""
        self._is_retired = True
        for worker in self._tasks:
            if worker.link:
                worker.link.channel.send(protocol.Retire())

    async def leave(self, deadline: float) -> None:
        """At `deadline`, in the loop's time, ends the workers that have not exited, unless they have streams."""
        for worker in list(self._tasks):
            await worker.settled.wait()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=max(deadline - asyncio.get_running_loop().time(), 0))
        for worker in self._tasks:
            if worker.link and worker.is_alive:
                worker.is_left_running = worker.link.has_streams
                worker.link.channel.close()
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    def _choose(self) -> _Worker | None:
        """The worker with the fewest connections. Another is started only if each has some."""
        if self._is_retired:
            return None
        own = [worker for worker in self._tasks if worker.is_alive and not worker.is_adopted]
        best = min(own, key=lambda worker: worker.connections, default=None)
        if (best and not best.connections) or len(own) >= self._most or time.monotonic() < self._retry_at:
            return best
        taken = {worker.number for worker in self._tasks}
        return self._add(next(number for number in itertools.count() if number not in taken), is_adopted=False)

    def _add(self, number: int, *, is_adopted: bool) -> _Worker:
        worker = _Worker(number, is_adopted)
        self._tasks[worker] = asyncio.create_task(self._keep(worker), context=contextvars.Context())
        self._tasks[worker].add_done_callback(lambda _: self._tasks.pop(worker))
        return worker

    async def _keep(self, worker: _Worker) -> None:
        """The whole life of a worker under this agent."""
        name = f"agentenv-proxy-{self._host.tag}-{worker.number}"
        try:
            link = worker.link = await (self._rejoin if worker.is_adopted else self._start)(worker, name)
        finally:
            worker.settled.set()
        if link:
            if self._is_retired:
                link.channel.send(protocol.Retire())
            await link.channel.closed
            await link.close()
            if not (self._is_retired or worker.is_adopted):
                log.warning("%s has stopped, and its connections with it", name)
        if not worker.is_left_running:
            try:
                await self._host.supervisor.end(name)
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._folder / str(worker.number))
            except (AgentenvError, OSError) as error:
                log.error("cannot remove %s: %s", name, error)

    async def _start(self, worker: _Worker, name: str) -> WorkerLink | None:
        supervisor, folder = self._host.supervisor, self._folder / str(worker.number)
        argv = [sys.executable, "-P", "-m", f"{__package__}.worker", str(folder)]
        try:
            with host_failure(f"start {name}"):
                folder.mkdir(exist_ok=True)  # first, so that a later agent finds whatever is started
                await supervisor.end(name)
                process = await supervisor.run(Program(name, "agentenv proxy worker", argv))
                async with asyncio.timeout(GREETING_TIMEOUT_S * self._host.timeout_scale):
                    while not (link := await self._greet(worker)):  # nothing announces a listener
                        if process.has_ended:
                            raise HostError(f"{name} did not start: {await supervisor.last_output(name)}")
                        await asyncio.sleep(0.005)
        except AgentenvError as error:
            log.error("the agent may have to carry guests' traffic itself: %s", error)
            self._retry_at = time.monotonic() + RETRY_S
            return None
        return link

    async def _rejoin(self, worker: _Worker, name: str) -> WorkerLink | None:
        """None if the worker has nothing left to do, or cannot be understood."""
        link = None
        with suppress(OSError):
            async with asyncio.timeout(GREETING_TIMEOUT_S * self._host.timeout_scale):
                link = await self._greet(worker)
        if not link:
            if await self._host.supervisor.is_wanted(name):
                log.warning("%s does not answer in version %d of the protocol, and is ended", name, protocol.VERSION)
        elif link.hello.result().connections:
            await link.adopt_leases()
            return link
        else:
            await link.close()
        return None

    async def _greet(self, worker: _Worker) -> WorkerLink | None:
        """None if nobody listens."""

        def on_connection_gone() -> None:
            worker.connections -= 1

        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if stream.connect_ex(str(protocol.socket_in(self._folder / str(worker.number)))):
            stream.close()
            return None
        link = WorkerLink(stream, self._router, self._clients.take_over, on_connection_gone)
        try:
            outcomes: list[asyncio.Future[Any]] = [link.hello, link.channel.closed]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not link.hello.done():
                link.channel.close()
        return link if link.hello.done() else None
