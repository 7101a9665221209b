"""The operations that clients ask for. Each finishes, or is undone, even if its client has left."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from typing import Any, Concatenate, ParamSpec, TypeVar

from agentenv_host import logs, metrics
from agentenv_host.ids import new_id
from agentenv_host.plugin.errors import AgentenvError, ConflictError, GuestError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.sandboxes import Reason
from agentenv_host.plugin.supervisor import Line
from agentenv_host.sandboxes.capture import Captured
from agentenv_host.sandboxes.creation import Creation, child_of
from agentenv_host.sandboxes.endings import EndedError
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.origins import Origin, Origins, Start
from agentenv_host.sandboxes.records import Query, Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Machinery, Sandbox
from agentenv_host.sandboxes.usage import UsageHistory
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.templates.names import Template, TemplateNames, split_reference

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")
Outcome = Record | AgentenvError

STORED_POLL_S = 0.05


def _uninterrupted(
    operation: Callable[Concatenate["Orchestrator", Arguments], Coroutine[Any, Any, ResultT]],
) -> Callable[Concatenate["Orchestrator", Arguments], Awaitable[ResultT]]:
    @functools.wraps(operation)
    def detached(self: "Orchestrator", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Awaitable[ResultT]:
        async def timed() -> ResultT:
            with metrics.operation(operation.__name__):
                return await operation(self, *args, **kwargs)

        return self._registry.detach(timed())

    return detached


class Orchestrator:
    def __init__(self, machinery: Machinery, registry: Registry, names: TemplateNames, origins: Origins) -> None:
        self._with = machinery
        self._registry = registry
        self._names = names
        self._origins = origins

    # Looking.

    async def get(self, sandbox_id: str) -> Record:
        return (await self._registry.get(sandbox_id)).record

    async def is_stored(self, sandbox_id: str, patience_s: float) -> tuple[Record, bool]:
        """Waits for that only while it is paused."""
        deadline = time.monotonic() + patience_s
        while True:
            stored = await self._with.custody.is_stored(record := await self.get(sandbox_id))
            if stored or not record.paused or time.monotonic() >= deadline:
                return record, stored
            await asyncio.sleep(STORED_POLL_S)

    async def console(self, sandbox_id: str) -> Sequence[Line]:
        """Also of one that has ended."""
        try:
            await self._registry.get(sandbox_id)
        except EndedError as error:
            if error.obituary.console:
                return error.obituary.console
        return await self._with.launcher.console(sandbox_id)

    async def search(self, query: Query) -> list[Record]:
        return await self._with.records.search(query)

    async def usage(self, sandbox_id: str) -> UsageHistory:
        sandbox = await self._registry.get(sandbox_id)
        if instance := sandbox.instance:
            try:
                await sandbox.usage.refresh(lambda: instance.while_alive(instance.envd.usage()))
            except GuestError:
                if sandbox.instance is instance:  # otherwise it was paused or killed as we asked
                    raise
        return sandbox.usage

    # Starting.

    @_uninterrupted
    async def create(self, asked: Creation) -> Record:
        with self._with.launcher.new_id((asked.template, asked.start)) as sandbox_id, logs.about(sandbox_id):
            async with (
                self._with.reviews.approval(asked.proposal(sandbox_id)) as approved,
                self._with.catalog.hold() as hold,
            ):
                creation = asked.as_amended(approved)
                with metrics.phase("template"):
                    name, snapshot, size = await self._origin(creation, hold)
                record = creation.record(sandbox_id, name, snapshot, size)
                (outcome,) = await self._start([record], snapshot, boot=creation.start.boot)
        if isinstance(outcome, AgentenvError):
            raise outcome
        return outcome

    async def _origin(self, creation: Creation, hold: Hold) -> Origin:
        if creation.cold:
            return await self._origins.cold(creation.template, creation.start, creation.cold, hold)
        return await self._origins.of(creation.template, creation.start, hold, creation.metadata)

    @_uninterrupted
    async def fork(self, sandbox_id: str, count: int, timeout_s: int) -> tuple[list[Outcome], Captured | None]:
        """One capture and `count` restores. Each child succeeds or fails alone."""

        async def approve(child_id: str) -> str | AgentenvError:
            try:
                proposal = parent.changed(id=child_id).proposal("fork", timeout_s)
                await approvals.enter_async_context(self._with.reviews.approval(proposal))
            except AgentenvError as error:
                return error
            return child_id

        parent = await self.get(sandbox_id)
        async with AsyncExitStack() as approvals, self._with.catalog.hold() as hold:
            child_ids = [approvals.enter_context(self._with.launcher.new_id()) for _ in range(count)]
            answers = await asyncio.gather(*map(approve, child_ids))
            vetoes: list[Outcome] = [answer for answer in answers if isinstance(answer, AgentenvError)]
            if len(vetoes) == count:
                return vetoes, None
            async with self._registry.turn(sandbox_id) as sandbox:
                captured = await sandbox.capture(hold, memory=True)
                children = [child_of(sandbox.record, each, timeout_s) for each in answers if isinstance(each, str)]
            return await self._start(children, captured.snapshot, boot=False) + vetoes, captured

    async def _start(self, records: Sequence[Record], snapshot: Snapshot, *, boot: bool) -> list[Outcome]:
        """Those that start are recorded together, so a crash leaves no part of a fork."""

        async def launch(sandbox: Sandbox) -> Outcome:
            with logs.about(sandbox.record.id):
                try:
                    await sandbox.launch(snapshot, boot=boot)
                except AgentenvError as error:
                    log.info("sandbox %s did not start: %s", sandbox.record.id, error)
                    return error
                log.info("sandbox %s started from %s", sandbox.record.id, sandbox.record.template)
                return sandbox.record

        sandboxes = [Sandbox(self._with, record, State.STARTING) for record in records]
        async with AsyncExitStack() as starts:
            for sandbox in sandboxes:
                await starts.enter_async_context(self._registry.first_turn(sandbox))
                await starts.enter_async_context(sandbox.starting())
            await self._with.custody.admit(records)
            launches = [asyncio.create_task(launch(sandbox)) for sandbox in sandboxes]
            await asyncio.wait(launches)
            outcomes = [each.result() for each in launches]
            await self._with.records.save(*(each for each in outcomes if isinstance(each, Record)), durable=False)
        return outcomes

    # Changing.

    @_uninterrupted
    async def connect(self, sandbox_id: str, timeout_s: int, start: Start) -> tuple[Record, bool]:
        """Resume it, or else extend its life if that is shorter. Also says whether it was resumed."""
        async with self._registry.turn(sandbox_id) as sandbox:
            size = self._origins.size(sandbox.record.size, start)
            if resumed := sandbox.state is State.PAUSED:
                await sandbox.resume(timeout_s, size, boot=start.boot)
            elif size != sandbox.record.size:
                raise ConflictError("a running sandbox cannot be resized", hint="pause it without memory first")
            elif (end_at := time.time() + timeout_s) > sandbox.record.end_at:
                await sandbox.update(durable=False, end_at=end_at)
            return sandbox.record, resumed

    @_uninterrupted
    async def resume(self, sandbox_id: str, timeout_s: int, start: Start) -> Record:
        async with self._registry.turn(sandbox_id) as sandbox:
            await sandbox.resume(timeout_s, self._origins.size(sandbox.record.size, start), boot=start.boot)
            return sandbox.record

    @_uninterrupted
    async def set_timeout(self, sandbox_id: str, timeout_s: int) -> None:
        async with self._registry.turn(sandbox_id) as sandbox:
            if sandbox.state is State.PAUSED:
                raise ConflictError("a paused sandbox has no timeout", hint="resume it with one")
            await sandbox.update(durable=False, end_at=time.time() + timeout_s)

    @_uninterrupted
    async def set_paused_retention(self, sandbox_id: str, retention_s: int | None) -> None:
        async with self._registry.turn(sandbox_id) as sandbox:
            await sandbox.update(policy=sandbox.record.policy.model_copy(update={"paused_retention_s": retention_s}))

    @_uninterrupted
    async def set_egress(self, sandbox_id: str, egress: EgressPolicy) -> None:
        async with self._registry.turn(sandbox_id) as sandbox:
            await sandbox.set_egress(egress)

    @_uninterrupted
    async def pause(self, sandbox_id: str, *, memory: bool, require_healthy: bool) -> Captured:
        async with self._registry.turn(sandbox_id) as sandbox:
            return await sandbox.pause(memory=memory, require_healthy=require_healthy)

    @_uninterrupted
    async def snapshot(self, sandbox_id: str, name: str | None, *, memory: bool) -> tuple[Template, Captured]:
        reference = name or new_id()
        await self._names.check_free_for_snapshot(reference)
        async with self._with.catalog.hold() as hold, self._registry.turn(sandbox_id) as sandbox:
            captured = await sandbox.capture(hold, memory=memory)
            template = Template(*split_reference(reference), captured.snapshot.id, sandbox_id=sandbox_id)
            await self._names.assign(template)
            return template, captured

    @_uninterrupted
    async def roll_back(self, sandbox_id: str, reference: str, *, boot: bool) -> None:
        await self._registry.get(sandbox_id)  # before any pull
        async with self._with.catalog.hold() as hold:
            with metrics.phase("template"):
                _, snapshot, _ = await self._origins.of(reference, Start(boot), hold)
            async with self._registry.turn(sandbox_id) as sandbox:
                await sandbox.roll_back(snapshot, hold, boot=boot)

    @_uninterrupted
    async def kill(self, sandbox_id: str) -> None:
        async with self._registry.turn(sandbox_id) as sandbox:
            await sandbox.kill(Reason.KILLED, "a client killed it")
