"""The sandboxes of this agent, and the turn-taking that keeps each one's transitions in some serial order."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from agentenv_host import logs, metrics
from agentenv_host.plugin.errors import AgentenvError, GuestError, MovedError, NotFoundError
from agentenv_host.plugin.sandboxes import Reason, Summary
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.sandboxes.deadlines import Deadlines
from agentenv_host.sandboxes.endings import EndedError, Endings
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.sandbox import Sandbox

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")
RETRY_S = 30


class Registry:
    """Also brings about the transitions that nobody asks for: at a deadline, and when a VM or its disk fails."""

    def __init__(self, endings: Endings) -> None:
        self._endings = endings
        self._sandboxes: dict[str, Sandbox] = {}
        self._active: dict[str, Sandbox] = {}
        """Those that are not paused, or are in a turn. Routine work looks at no others, who may be very many."""
        self._deadlines = Deadlines(lambda sandbox_id: self.detach(self._expire(sandbox_id)))
        self._watchers: dict[str, tuple[Instance, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.closing = False

    def __iter__(self) -> Iterator[Sandbox]:
        """The paused come last, so that a search for one that runs need not pass them."""
        yield from self._active.values()
        yield from (sandbox for sandbox_id, sandbox in self._sandboxes.items() if sandbox_id not in self._active)

    def add(self, sandbox: Sandbox) -> None:
        self._sandboxes[sandbox.record.id] = sandbox
        self._follow(sandbox)

    def with_vms(self) -> list[tuple[Sandbox, Instance]]:
        return [(sandbox, sandbox.instance) for sandbox in self._active.values() if sandbox.instance]

    def count_by_state(self) -> Counter[State]:
        counts = Counter(sandbox.state for sandbox in self._active.values())
        counts[State.PAUSED] += len(self._sandboxes) - len(self._active)
        return counts

    def summaries(self, *, paused: bool = True) -> list[Summary]:
        """A plugin may ask from a thread of its own."""
        among, left_out = (self._sandboxes, {State.GONE}) if paused else (self._active, {State.GONE, State.PAUSED})
        return [sandbox.summary() for sandbox in list(among.values()) if sandbox.state not in left_out]

    def find(self, sandbox_id: str) -> Sandbox | None:
        sandbox = self._sandboxes.get(sandbox_id)
        return sandbox if sandbox and sandbox.state is not State.GONE else None

    async def get(self, sandbox_id: str) -> Sandbox:
        if not (sandbox := self.find(sandbox_id)):
            raise await self._endings.absence(sandbox_id)
        return sandbox

    @asynccontextmanager
    async def turn(self, sandbox_id: str) -> AsyncIterator[Sandbox]:
        """Wait for the transitions that were asked for earlier."""
        sandbox = await self.get(sandbox_id)
        with metrics.phase("turn"):
            await sandbox.lock.acquire()
        try:
            if sandbox.state is State.GONE:
                raise await self._absence(sandbox)
            self._active[sandbox_id] = sandbox
            with logs.about(sandbox_id):
                yield sandbox
        finally:
            self._follow(sandbox)
            sandbox.lock.release()

    @asynccontextmanager
    async def first_turn(self, sandbox: Sandbox) -> AsyncIterator[None]:
        async with sandbox.lock:
            self._sandboxes[sandbox.record.id] = self._active[sandbox.record.id] = sandbox
            try:
                yield
            finally:
                self._follow(sandbox)

    def note_faults(self, faults: Mapping[Instance, DiskFault]) -> None:
        for sandbox, instance in self.with_vms():
            fault = faults.get(instance)
            if fault and fault.what != sandbox.record.io_error and not sandbox.lock.locked():
                self.detach(self._unasked(sandbox.record.id, instance, partial(Sandbox.suffer, fault=fault)))

    def detach(self, work: Coroutine[Any, Any, ResultT]) -> asyncio.Future[ResultT]:
        """Run to the end, even if whoever awaits the result is cancelled."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

    async def close(self) -> list[Instance]:
        """Let the transitions under way finish, and start no more. Returns the VMs that are left running."""
        self.closing = True
        self._deadlines.clear()
        while self._tasks:
            await asyncio.wait(self._tasks)
        for _, watcher in self._watchers.values():
            watcher.cancel()
        return [instance for _, instance in self.with_vms()]

    async def _absence(self, sandbox: Sandbox) -> AgentenvError:
        error = await self._endings.absence(sandbox.record.id)
        has_moved = sandbox.record.released and not isinstance(error, EndedError)
        return MovedError(f"sandbox {sandbox.record.id} has just moved to another node") if has_moved else error

    def _follow(self, sandbox: Sandbox) -> None:
        """Bring the timer, the watcher and the tables into line with what the sandbox now is."""
        if self._sandboxes.get(sandbox.record.id) is not sandbox:  # it has gone, and may have come back since
            return
        sandbox_id, gone = sandbox.record.id, sandbox.state is State.GONE
        self._deadlines.set(sandbox_id, None if gone or self.closing else sandbox.record.deadline)
        watched, watcher = self._watchers.get(sandbox_id, (None, None))
        if watched is not sandbox.instance:
            if watcher:
                watcher.cancel()
                del self._watchers[sandbox_id]
            if instance := sandbox.instance:
                self._watchers[sandbox_id] = instance, asyncio.create_task(self._watch(sandbox_id, instance))
        if gone or sandbox.state is State.PAUSED:
            self._active.pop(sandbox_id, None)
        else:
            self._active[sandbox_id] = sandbox
        if gone:
            del self._sandboxes[sandbox_id]

    async def _watch(self, sandbox_id: str, instance: Instance) -> None:
        await instance.process.wait()
        while True:  # until `_follow` cancels this. The disk may be too full to record its end just now.
            await self.detach(self._unasked(sandbox_id, instance, _bury))
            await asyncio.sleep(RETRY_S)

    async def _unasked(self, sandbox_id: str, instance: Instance, act: Callable[[Sandbox], Awaitable[None]]) -> None:
        """Unless it has another VM by then."""
        try:
            async with self.turn(sandbox_id) as sandbox:
                if sandbox.instance is instance:
                    await act(sandbox)
        except NotFoundError:
            pass
        except Exception as error:
            log.error("cannot record what befell sandbox %s: %s", sandbox_id, error, exc_info=_is_a_bug(error))

    async def _expire(self, sandbox_id: str) -> None:
        try:
            async with self.turn(sandbox_id) as sandbox:
                if sandbox.record.deadline is not None and sandbox.record.deadline <= time.time():
                    with metrics.operation("expire"):
                        await _time_out(sandbox)
        except (NotFoundError, MovedError):
            pass
        except Exception as error:
            # Its owner may want what is in it, so it lives on until it can be paused.
            log.error("sandbox %s is overdue: %s", sandbox_id, error, exc_info=_is_a_bug(error))
            self._deadlines.set(sandbox_id, None if self.closing else time.time() + RETRY_S)


def _is_a_bug(error: Exception) -> bool:
    return not isinstance(error, AgentenvError)


async def _bury(sandbox: Sandbox) -> None:
    with metrics.operation("bury"):
        await sandbox.bury()


async def _time_out(sandbox: Sandbox) -> None:
    record = sandbox.record
    if record.paused or record.policy.on_timeout == "kill":
        await sandbox.kill(Reason.EXPIRED, f"its {'retention' if record.paused else 'timeout'} ran out")
        return
    try:
        await sandbox.pause(memory=record.policy.on_timeout == "pause")
    except GuestError as error:
        # Only a pause without memory needs the guest's help, and refusing that must not buy it more time.
        log.warning("sandbox %s is paused with its memory after all: %s", record.id, error)
        await sandbox.pause(memory=True)
