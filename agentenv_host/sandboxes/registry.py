"""The sandboxes of this agent, their locks, and the transitions that timers and failures start."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from agentenv_host.plugin.callers import Caller, current_caller
from agentenv_host.plugin.errors import (
    AgentenvError,
    DamagedError,
    GuestError,
    HostError,
    MovedError,
    NotFoundError,
    UnavailableError,
)
from agentenv_host.plugin.sandboxes import Reason, Summary
from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.tasks import Tasks, shielded
from agentenv_host.plugin.volumes import Mount
from agentenv_host.sandboxes.capture import pause
from agentenv_host.sandboxes.endings import EndedError, Endings
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.sandbox import Sandbox
from agentenv_host.sandboxes.timeouts import Timeouts
from agentenv_host.state import logs, metrics
from agentenv_host.vm.running import RunningVm

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")
RETRY_S = 30


class Registry:
    def __init__(self, endings: Endings) -> None:
        self._endings = endings
        self._sandboxes: dict[str, Sandbox] = {}
        self._active: dict[str, Sandbox] = {}
        """Those that are not paused, or are locked. Routine work looks at no others, who may be very many."""
        self._timeouts = Timeouts(lambda sandbox_id: self.shielded(self._expire(sandbox_id)))
        self._watchers: dict[str, tuple[RunningVm, asyncio.Task[None]]] = {}
        self._tasks = Tasks()
        self.closing = False

    def __iter__(self) -> Iterator[Sandbox]:
        """The paused come last, so that a search for one that runs need not pass them."""
        yield from self._active.values()
        yield from (sandbox for sandbox_id, sandbox in self._sandboxes.items() if sandbox_id not in self._active)

    def add(self, sandbox: Sandbox) -> None:
        self._sandboxes[sandbox.record.id] = sandbox
        self._refresh(sandbox)

    def with_vms(self) -> list[tuple[Sandbox, RunningVm]]:
        return [(sandbox, sandbox.vm) for sandbox in self._active.values() if sandbox.vm]

    def count_by_state(self) -> Counter[State]:
        counts = Counter(sandbox.state for sandbox in self._active.values())
        counts[State.PAUSED] += len(self._sandboxes) - len(self._active)
        return counts

    def summaries(self, *, paused: bool = True) -> list[Summary]:
        """A plugin may ask from a thread of its own."""
        among, left_out = (self._sandboxes, {State.GONE}) if paused else (self._active, {State.GONE, State.PAUSED})
        return [sandbox.summary() for sandbox in list(among.values()) if sandbox.state not in left_out]

    def unpaused(self) -> list[Record]:
        return [each.record for each in self._active.values() if not (each.record.paused or each.state is State.GONE)]

    def find(self, sandbox_id: str) -> Sandbox | None:
        sandbox = self._sandboxes.get(sandbox_id)
        return sandbox if sandbox and sandbox.state is not State.GONE else None

    def mounts_of(self, sandbox_id: str) -> Sequence[Mount]:
        return sandbox.record.volumes if (sandbox := self.find(sandbox_id)) else ()

    async def get(self, sandbox_id: str) -> Sandbox:
        if not (sandbox := self.find(sandbox_id)):
            raise await self._endings.not_found(sandbox_id)
        return sandbox

    async def authorize(self, sandbox_id: str) -> Caller:
        """To the caller, another team's sandbox has never existed. An administrator goes on for the sandbox's team."""
        caller = current_caller()
        if sandbox := self._sandboxes.get(sandbox_id):
            team = sandbox.record.team
        elif caller.is_admin:
            return caller
        elif isinstance(error := await self._endings.not_found(sandbox_id), EndedError):
            team = error.ended.team
        else:
            raise error
        if not caller.may_reach(team):
            raise self._endings.unknown(sandbox_id)
        return caller if team == caller.team else replace(caller, team=team)

    @asynccontextmanager
    async def locked(self, sandbox_id: str) -> AsyncIterator[Sandbox]:
        """Waits for the transitions that were asked for earlier, and so for a kill that is still ending the VMM."""
        sandbox = self._sandboxes.get(sandbox_id) or await self.get(sandbox_id)
        with metrics.phase("turn"):
            await sandbox.lock.acquire()
        try:
            if sandbox.retry_end and sandbox.state is not State.GONE:
                with logs.about(sandbox_id):
                    await _finish_ending(sandbox_id, sandbox.retry_end)
            if sandbox.state is State.GONE:
                raise await self._not_found(sandbox)
            self._active[sandbox_id] = sandbox
            with logs.about(sandbox_id):
                yield sandbox
        finally:
            self._refresh(sandbox)
            sandbox.lock.release()

    @asynccontextmanager
    async def adding(self, sandbox: Sandbox) -> AsyncIterator[None]:
        """Holds the lock of a new sandbox."""
        async with sandbox.lock:
            self._sandboxes[sandbox.record.id] = self._active[sandbox.record.id] = sandbox
            try:
                yield
            finally:
                self._refresh(sandbox)

    def note_faults(self, faults: Mapping[RunningVm, DiskFault]) -> None:
        for sandbox, vm in self.with_vms():
            fault = faults.get(vm)
            if fault and fault.what != sandbox.record.io_error and not sandbox.lock.locked():
                self.shielded(self._react(sandbox.record.id, vm, partial(Sandbox.on_disk_fault, fault=fault)))

    def shielded(self, work: Coroutine[Any, Any, ResultT]) -> asyncio.Future[ResultT]:
        """Run to the end, even if whoever awaits the result is cancelled."""
        return shielded(self._tasks.start(work))

    def run_operation(self, name: str, work: Coroutine[Any, Any, ResultT]) -> asyncio.Future[ResultT]:
        """The same for a client's request, which is timed under that name."""

        async def timed() -> ResultT:
            with metrics.operation(name):
                return await work

        return self.shielded(timed())

    async def close(self) -> list[RunningVm]:
        """Let the transitions under way finish, and start no more. Returns the VMs that are left running."""
        self.closing = True
        self._timeouts.clear()
        while self._tasks:
            await asyncio.wait(self._tasks)
        for _, watcher in self._watchers.values():
            watcher.cancel()
        return [vm for _, vm in self.with_vms()]

    async def _not_found(self, sandbox: Sandbox) -> AgentenvError:
        error = await self._endings.not_found(sandbox.record.id)
        has_moved = sandbox.record.released and not isinstance(error, EndedError)
        return MovedError(f"sandbox {sandbox.record.id} has just moved to another node") if has_moved else error

    def _refresh(self, sandbox: Sandbox) -> None:
        """Bring the timer, the watcher and the tables into line with what the sandbox now is."""
        if self._sandboxes.get(sandbox.record.id) is not sandbox:  # it has gone, and may have come back since
            return
        sandbox_id, gone = sandbox.record.id, sandbox.state is State.GONE
        deadline = time.time() + RETRY_S if sandbox.retry_end else sandbox.record.deadline
        self._timeouts.set(sandbox_id, None if gone or self.closing else deadline)
        watched, watcher = self._watchers.get(sandbox_id, (None, None))
        if watched is not sandbox.vm:
            if watcher:
                watcher.cancel()
                del self._watchers[sandbox_id]
            if vm := sandbox.vm:
                self._watchers[sandbox_id] = vm, asyncio.create_task(self._watch(sandbox_id, vm))
        if gone or sandbox.state is State.PAUSED:
            self._active.pop(sandbox_id, None)
        else:
            self._active[sandbox_id] = sandbox
        if gone:
            del self._sandboxes[sandbox_id]

    async def _watch(self, sandbox_id: str, vm: RunningVm) -> None:
        await vm.process.wait()
        while True:  # until `_refresh` cancels this. The disk may be too full to record its end just now.
            await self.shielded(self._react(sandbox_id, vm, _end_after_exit))
            await asyncio.sleep(RETRY_S)

    async def _react(self, sandbox_id: str, vm: RunningVm, act: Callable[[Sandbox], Awaitable[None]]) -> None:
        """Unless it has another VM by then."""
        try:
            async with self.locked(sandbox_id) as sandbox:
                if sandbox.vm is vm:
                    await act(sandbox)
        except NotFoundError:
            pass
        except Exception as error:
            log.error("cannot record what happened to sandbox %s: %s", sandbox_id, error, exc_info=_is_a_bug(error))

    async def _expire(self, sandbox_id: str) -> None:
        try:
            async with self.locked(sandbox_id) as sandbox:
                if sandbox.record.deadline is not None and sandbox.record.deadline <= time.time():
                    with metrics.operation("expire"):
                        await _time_out(sandbox)
        except (NotFoundError, MovedError):
            pass
        except Exception as error:
            # Its owner may want what is in it, so it lives on until it can be paused.
            log.error("sandbox %s is overdue: %s", sandbox_id, error, exc_info=_is_a_bug(error))
            self._timeouts.set(sandbox_id, None if self.closing else time.time() + RETRY_S)


def _is_a_bug(error: Exception) -> bool:
    return not isinstance(error, AgentenvError)


async def _finish_ending(sandbox_id: str, end: Callable[[], Awaitable[object]]) -> None:
    try:
        await end()
    except AgentenvError as error:
        message = f"sandbox {sandbox_id} has stopped, and the host cannot yet finish ending it: {error.message}"
        raise UnavailableError(message, hint=error.hint) from error


async def _end_after_exit(sandbox: Sandbox) -> None:
    with metrics.operation("bury"):
        await sandbox.end_after_exit()


async def _time_out(sandbox: Sandbox) -> None:
    record = sandbox.record
    if record.paused or record.policy.on_timeout == "kill":
        await sandbox.kill(Reason.EXPIRED, f"its {'retention' if record.paused else 'timeout'} ran out")
        return
    try:
        if record.policy.on_timeout == "pause" or not await _pause_disk(sandbox):
            await pause(sandbox, memory=True)
    except DamagedError:
        await sandbox.kill(Reason.EXPIRED, "its timeout ran out, and it could not be paused")


async def _pause_disk(sandbox: Sandbox) -> bool:
    """That needs the guest's help, and refusing it must not buy the guest more time."""
    try:
        await pause(sandbox, memory=False)
    except (GuestError, HostError) as error:
        if isinstance(error, HostError) and not (sandbox.vm and sandbox.record.io_error):  # see `blame.given`
            raise
        log.warning("sandbox %s is paused with its memory after all: %s", sandbox.record.id, error)
        return False
    return True
