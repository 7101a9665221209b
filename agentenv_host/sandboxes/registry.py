"""The sandboxes of this agent, and the turn-taking that keeps each one's transitions in some serial order."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from agentenv_host.plugin.errors import AgentenvError, GuestError, NotFoundError
from agentenv_host.sandboxes.deadlines import Deadlines
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.sandbox import KILLED, Sandbox

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")
RETRY_EXPIRY_S = 30


class Registry:
    """Also brings about the transitions that nobody asks for: at a deadline, and when a VM dies."""

    def __init__(self) -> None:
        self._sandboxes: dict[str, Sandbox] = {}
        self._deadlines = Deadlines(lambda sandbox_id: self.detach(self._expire(sandbox_id)))
        self._watchers: dict[str, tuple[Instance, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.closing = False

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(self._sandboxes.values())

    def add(self, sandbox: Sandbox) -> None:
        self._sandboxes[sandbox.record.id] = sandbox
        self._follow(sandbox)

    def get(self, sandbox_id: str) -> Sandbox:
        sandbox = self._sandboxes.get(sandbox_id)
        if sandbox is None or sandbox.state is State.GONE:
            raise NotFoundError(f"sandbox {sandbox_id[:64]!r} was not found: {KILLED}")
        return sandbox

    @asynccontextmanager
    async def turn(self, sandbox_id: str) -> AsyncIterator[Sandbox]:
        """Wait for the transitions that were asked for earlier."""
        async with self.get(sandbox_id).lock:
            sandbox = self.get(sandbox_id)
            try:
                yield sandbox
            finally:
                self._follow(sandbox)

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
        return [sandbox.instance for sandbox in self._sandboxes.values() if sandbox.instance]

    def _follow(self, sandbox: Sandbox) -> None:
        """Bring the timer and the watcher into line with what the sandbox now is."""
        sandbox_id, gone = sandbox.record.id, sandbox.state is State.GONE
        self._deadlines.set(sandbox_id, None if gone or self.closing else sandbox.record.deadline)
        watched, watcher = self._watchers.get(sandbox_id, (None, None))
        if watched is not sandbox.instance:
            if watcher:
                watcher.cancel()
                del self._watchers[sandbox_id]
            if instance := sandbox.instance:
                self._watchers[sandbox_id] = instance, asyncio.create_task(self._watch(sandbox_id, instance))
        if gone:
            del self._sandboxes[sandbox_id]

    async def _watch(self, sandbox_id: str, instance: Instance) -> None:
        await instance.process.wait()
        self.detach(self._bury(sandbox_id, instance))

    async def _bury(self, sandbox_id: str, instance: Instance) -> None:
        with suppress(NotFoundError):
            async with self.turn(sandbox_id) as sandbox:
                if sandbox.instance is instance:
                    log.warning("the VM of sandbox %s stopped", sandbox_id)
                    await sandbox.kill(f"its VM stopped, so {KILLED}")

    async def _expire(self, sandbox_id: str) -> None:
        try:
            async with self.turn(sandbox_id) as sandbox:
                record = sandbox.record
                if record.deadline is None or record.deadline > time.time():
                    return
                if record.paused or record.policy.on_timeout == "kill":
                    await sandbox.kill()
                else:
                    await _pause_whatever_the_guest_does(sandbox, memory=record.policy.on_timeout == "pause")
        except NotFoundError:
            pass
        except Exception as error:
            # Its owner may want what is in it, so it lives on until it can be paused.
            log.error("sandbox %s is overdue: %s", sandbox_id, error, exc_info=not isinstance(error, AgentenvError))
            self._deadlines.set(sandbox_id, None if self.closing else time.time() + RETRY_EXPIRY_S)


async def _pause_whatever_the_guest_does(sandbox: Sandbox, *, memory: bool) -> None:
    """Only a pause without memory needs its help, and refusing that must not buy it more time."""
    try:
        await sandbox.pause(memory=memory)
    except GuestError as error:
        log.warning("sandbox %s is paused with its memory after all: %s", sandbox.record.id, error)
        await sandbox.pause(memory=True)
