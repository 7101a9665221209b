"""What clients ask of sandboxes that exist. Each operation finishes or is undone, even if its client has left."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.errors import ConflictError, GuestError, NotFoundError
from agentenv_host.plugin.idempotency import Made, write_for
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.network_extension import Fields
from agentenv_host.plugin.sandboxes import Reason
from agentenv_host.plugin.supervisor import Line
from agentenv_host.plugin.templates import Template, split_reference
from agentenv_host.sandboxes import blame, capture, restore
from agentenv_host.sandboxes.endings import EndedError
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.records import Query, Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Sandbox, SandboxServices
from agentenv_host.sandboxes.usage import UsageHistory
from agentenv_host.state import metrics
from agentenv_host.state.ids import new_id
from agentenv_host.templates.names import TemplateNames
from agentenv_host.templates.resolver import Resolver, Start
from agentenv_host.vm.capture import Captured

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")

STORED_POLL_S = 0.05


def _uninterrupted(
    operation: Callable[Concatenate["Orchestrator", Arguments], Coroutine[Any, Any, ResultT]],
) -> Callable[Concatenate["Orchestrator", Arguments], Awaitable[ResultT]]:
    @functools.wraps(operation)
    def run(self: "Orchestrator", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Awaitable[ResultT]:
        return self._registry.run_operation(operation.__name__, operation(self, *args, **kwargs))

    return run


class Orchestrator:
    def __init__(self, services: SandboxServices, registry: Registry, names: TemplateNames, resolver: Resolver) -> None:
        self._services = services
        self._registry = registry
        self._names = names
        self._resolver = resolver

    # Looking.

    async def get(self, sandbox_id: str) -> Record:
        if (sandbox := await self._registry.get(sandbox_id)).retry_end:
            async with self._registry.locked(sandbox_id):
                pass  # That raises. If it seemed to run, clients would blame its workload for their failed calls.
        return sandbox.record

    async def is_stored(self, sandbox_id: str, wait_s: float) -> tuple[Record, bool]:
        """Waits for that only while it is paused. To wait is to ask for its upload."""
        deadline = time.monotonic() + wait_s
        while True:
            stored = await self._services.ownership.is_stored(record := await self.get(sandbox_id))
            if stored or not record.paused or time.monotonic() >= deadline:
                return record, stored
            self._services.ownership.request_upload(record)
            await asyncio.sleep(STORED_POLL_S)

    async def console(self, sandbox_id: str) -> Sequence[Line]:
        """Also of one that has ended."""
        try:
            await self._registry.get(sandbox_id)
        except EndedError as error:
            if error.ended.console:
                return error.ended.console
        return await self._services.launcher.console(sandbox_id)

    async def search(self, query: Query) -> list[Record]:
        return await self._services.records.search(query)

    async def usage(self, sandbox_id: str) -> UsageHistory:
        sandbox = await self._registry.get(sandbox_id)
        if vm := sandbox.vm:
            try:
                await sandbox.usage.refresh(lambda: vm.while_alive(vm.envd.usage()))
            except GuestError as error:
                if sandbox.vm is vm and not vm.process.has_ended:  # otherwise it stopped as we asked
                    raise blame.given(sandbox.record.io_error, error) from None
        return sandbox.usage

    # Changing.

    @_uninterrupted
    async def connect(self, sandbox_id: str, timeout_s: int, start: Start) -> tuple[Record, bool]:
        """Resume it, or else extend its life if that is shorter. Also says whether it was resumed."""
        async with self._registry.locked(sandbox_id) as sandbox:
            size = self._size(sandbox, start)
            if resumed := sandbox.state is State.PAUSED:
                await restore.resume(sandbox, timeout_s, size, boot=start.boot)
            elif size != sandbox.record.size:
                raise ConflictError("a running sandbox cannot be resized", hint="pause it without memory first")
            elif (end_at := time.time() + timeout_s) > sandbox.record.end_at:
                await sandbox.update(durable=False, end_at=end_at)
            return sandbox.record, resumed

    @_uninterrupted
    async def resume(self, sandbox_id: str, timeout_s: int, start: Start) -> Record:
        async with self._registry.locked(sandbox_id) as sandbox:
            await restore.resume(sandbox, timeout_s, self._size(sandbox, start), boot=start.boot)
            return sandbox.record

    @_uninterrupted
    async def set_timeout(self, sandbox_id: str, timeout_s: int, *, may_shorten: bool = True) -> None:
        async with self._registry.locked(sandbox_id) as sandbox:
            if sandbox.state is State.PAUSED:
                raise ConflictError("a paused sandbox has no timeout", hint="resume it with one")
            if (end_at := time.time() + timeout_s) > sandbox.record.end_at or may_shorten:
                await sandbox.update(durable=False, end_at=end_at)

    @_uninterrupted
    async def set_paused_retention(self, sandbox_id: str, retention_s: int | None) -> None:
        async with self._registry.locked(sandbox_id) as sandbox:
            await sandbox.update(policy=sandbox.record.policy.model_copy(update={"paused_retention_s": retention_s}))

    async def connections(self, sandbox_id: str) -> ConnectionLog:
        async with self._registry.locked(sandbox_id) as sandbox:
            return await sandbox.connections()

    @_uninterrupted
    async def set_egress(self, sandbox_id: str, egress: EgressPolicy, fields: Fields | None = None) -> None:
        async with self._registry.locked(sandbox_id) as sandbox:
            launcher, before = self._services.launcher, sandbox.record
            network = await launcher.extensions.accept(fields or {}, egress, before.network)
            if sandbox.vm:
                await launcher.prepare_guest(sandbox.vm, before.identity, network)
            await sandbox.update(egress=egress, network=network)
            try:
                if sandbox.vm:
                    await launcher.set_egress(sandbox.vm, egress, network)
            except BaseException:
                await sandbox.update(egress=before.egress, network=before.network)
                raise

    @_uninterrupted
    async def pause(self, sandbox_id: str, *, memory: bool, require_healthy: bool) -> Captured:
        async with self._registry.locked(sandbox_id) as sandbox:
            return await capture.pause(sandbox, memory=memory, require_healthy=require_healthy)

    @_uninterrupted
    async def snapshot(self, sandbox_id: str, name: str | None, *, memory: bool) -> tuple[Template, Captured]:
        reference = name or new_id()
        await self._names.check_free_for_snapshot(reference)
        async with self._services.catalog.lease() as lease, self._registry.locked(sandbox_id) as sandbox:
            captured = await capture.capture(sandbox, lease, memory=memory)
            template = Template(*split_reference(reference), captured.snapshot.id, sandbox_id=sandbox_id)
            made = write_for(Made(snapshots=() if name else [template.reference]))
            also = self._services.outboxes.checkpointed(sandbox.record, template.reference, made)
            await self._names.assign(template, also=also)
            return template, captured

    @_uninterrupted
    async def roll_back(self, sandbox_id: str, reference: str, *, boot: bool) -> None:
        await self._registry.get(sandbox_id)  # before any pull
        async with self._services.catalog.lease() as lease:
            with metrics.phase("template"):
                snapshot = await self._resolver.whole_snapshot(reference, lease, boot=boot)
            async with (
                self._registry.locked(sandbox_id) as sandbox,
                self._services.quotas.resizing(sandbox.record, snapshot.manifest.size),
            ):
                await restore.roll_back(sandbox, snapshot, lease, boot=boot)

    @_uninterrupted
    async def kill(self, sandbox_id: str) -> None:
        try:
            async with self._registry.locked(sandbox_id) as sandbox:
                await sandbox.kill(Reason.KILLED, "a client killed it")
        except NotFoundError:
            await self._services.launcher.ensure_ended(sandbox_id)  # an earlier kill may have failed to end its VMM
            raise

    def _size(self, sandbox: Sandbox, start: Start) -> Size:
        return self._resolver.size(start.cpu_count, start.memory_mib, usual=sandbox.record.size)
