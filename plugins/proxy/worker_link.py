"""The agent's side of its channel to one worker: grants leases, opens connections to guests, and says when VMs stop."""

import asyncio
import errno
import itertools
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any

from agentenv_host.plugin.errors import AgentenvError, NotFoundError
from agentenv_host.plugin.proxy import Route, Router
from agentenv_plugins.proxy import protocol
from agentenv_plugins.proxy.channel import Channel
from agentenv_plugins.proxy.dial import dial
from agentenv_plugins.proxy.ports import EXTENSION, ports_in
from agentenv_plugins.proxy.refusals import check_token, refusal_for

log = logging.getLogger(__name__)


class WorkerLink:
    def __init__(
        self,
        stream: socket.socket,
        router: Router,
        take_over: Callable[[protocol.Handover, socket.socket | None], None],
        on_connection_gone: Callable[[], None],
    ) -> None:
        self.channel = Channel(stream, self._receive)
        self.hello: asyncio.Future[protocol.Hello] = asyncio.Future()
        self._router = router
        self._take_over = take_over
        self._on_connection_gone = on_connection_gone
        self._routes: dict[int, Route] = {}
        """Those that the worker knows, and may have connections through."""
        self._route_numbers: dict[asyncio.Future[str], int] = {}
        self._unused_numbers = itertools.count()
        self._leases: dict[int, asyncio.Event] = {}
        """Each event is set when the worker releases that lease."""
        self._leased_routes: dict[int, Route] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def has_streams(self) -> bool:
        """Whether the worker has a request in flight to a VM that runs."""
        return any(not route.ended.done() for route in self._leased_routes.values())

    async def adopt_leases(self) -> None:
        """Takes on the leases that an earlier agent granted, and ends those whose VMs have stopped since."""
        for lease, number, sandbox_id in self.hello.result().leases:
            held = AsyncExitStack()
            try:
                await self._router.ingress(sandbox_id)  # which says why, if the sandbox has ended
                if not self._router.next_transition(sandbox_id):  # `route` would wake it
                    raise NotFoundError(f"sandbox {sandbox_id} was not found: it is paused")
                route = await held.enter_async_context(self._router.route(sandbox_id))
            except AgentenvError as error:
                self.channel.send(protocol.Ended(number, str(error)))
            else:
                self._watch(route, number)
                self._leased_routes[lease] = route
                self._start(self._hold_adopted(lease, held))

    async def close(self) -> None:
        """Gives back all routes."""
        self.channel.close()
        for route in self._routes.values():
            route.ended.remove_done_callback(self._on_ended)
        await asyncio.sleep(0)  # a task that is cancelled before its first step would give nothing back
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _receive(self, record: protocol.Record, passed: socket.socket | None) -> None:
        match record:
            case protocol.Handover():
                self._on_connection_gone()
                self._take_over(record, passed)
            case protocol.Closed():
                self._on_connection_gone()
            case protocol.Ask():
                self._start(self._answer(record))
            case protocol.Release(lease):
                self._leases[lease].set()
            case protocol.Dial():
                self._dial(record)
            case protocol.Hello(_, leases):
                self._leases = {lease: asyncio.Event() for lease, _, _ in leases}
                self.hello.set_result(record)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)

    async def _answer(self, ask: protocol.Ask) -> None:
        try:
            if await self._router.peer_for(ask.sandbox_id, ask.method, ask.path, ask.proof):
                self.channel.send(protocol.Elsewhere(ask.call))
            else:
                await self._grant(ask)
        except AgentenvError as error:
            refusal = refusal_for(error)
            self.channel.send(protocol.Refused(ask.call, refusal.status, refusal.message, refusal.retry_after_s))
        except Exception:
            log.exception("a request could not be routed")
            self.channel.send(protocol.Refused(ask.call, 502, "the agent failed to route the request", None))

    async def _grant(self, ask: protocol.Ask) -> None:
        """Returns when the lease has been released."""
        lease, ingress = ask.call, await self._router.ingress(ask.sandbox_id)
        check_token(ingress, ask.port, ask.token)

        def revoke(_: object = None) -> None:
            self.channel.send(protocol.Revoke(lease))

        async with self._router.route(ask.sandbox_id) as route, AsyncExitStack() as undo:
            if (number := self._route_numbers.get(route.ended)) is None:
                self._watch(route, number := next(self._unused_numbers))
            self._leases[lease], self._leased_routes[lease] = asyncio.Event(), route
            ports = ports_in(self._router.network_fields(ask.sandbox_id, EXTENSION))
            self.channel.send(protocol.Granted(lease, number, ingress.traffic_token, ingress.host_mask, *ports))
            if transition := self._router.next_transition(ask.sandbox_id):
                transition.add_done_callback(revoke)
                undo.callback(transition.remove_done_callback, revoke)
            else:
                revoke()
            await self._until_released(lease)

    async def _hold_adopted(self, lease: int, held: AsyncExitStack) -> None:
        async with held:
            await self._until_released(lease)

    async def _until_released(self, lease: int) -> None:
        await self._leases[lease].wait()
        del self._leases[lease], self._leased_routes[lease]

    def _watch(self, route: Route, number: int) -> None:
        if number not in self._routes:
            self._routes[number], self._route_numbers[route.ended] = route, number
            route.ended.add_done_callback(self._on_ended)

    def _on_ended(self, ended: asyncio.Future[str]) -> None:
        del self._routes[number := self._route_numbers.pop(ended)]
        self.channel.send(protocol.Ended(number, ended.result()))

    def _dial(self, call: protocol.Dial) -> None:
        if not (route := self._routes.get(call.route)):
            self.channel.send(protocol.Dialled(call.call, errno.EHOSTDOWN))
            return
        try:
            connection = dial(route, call.port)
        except OSError as error:
            self.channel.send(protocol.Dialled(call.call, error.errno or errno.EIO))
        else:
            self.channel.send(protocol.Dialled(call.call, 0), connection)
