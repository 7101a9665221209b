"""The operations that clients ask for. Each finishes, or is undone, even if its client has left."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from agentenv_host.config import SandboxSettings
from agentenv_host.ids import new_id, new_token
from agentenv_host.plugin.errors import AgentenvError, ConflictError, GuestError, InvalidError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.proxy import Ingress
from agentenv_host.sandboxes.capture import Captured
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.records import Policy, Query, Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Machinery, Sandbox
from agentenv_host.sandboxes.usage import UsageHistory
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.snapshots.manifest import Size
from agentenv_host.templates.names import DEFAULT_TAG, Template, TemplateNames
from agentenv_host.templates.warm import WarmSnapshots

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Start:
    """How a VM is to start, where that differs from its snapshot."""

    boot: bool = False
    """From the snapshot's disk, leaving its memory aside."""
    cpu_count: int | None = None
    memory_mib: int | None = None


@dataclass(frozen=True)
class Creation:
    template: str
    policy: Policy
    start: Start = Start()
    private_ports: bool = False
    host_mask: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    egress: EgressPolicy = field(default_factory=EgressPolicy)


def _uninterrupted(
    operation: Callable[Concatenate["Orchestrator", Arguments], Coroutine[Any, Any, ResultT]],
) -> Callable[Concatenate["Orchestrator", Arguments], Awaitable[ResultT]]:
    @functools.wraps(operation)
    def detached(self: "Orchestrator", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Awaitable[ResultT]:
        return self._registry.detach(operation(self, *args, **kwargs))

    return detached


class Orchestrator:
    def __init__(
        self,
        machinery: Machinery,
        registry: Registry,
        names: TemplateNames,
        warm: WarmSnapshots,
        settings: SandboxSettings,
    ) -> None:
        self._with = machinery
        self._registry = registry
        self._names = names
        self._warm = warm
        self._settings = settings

    # Looking.

    def get(self, sandbox_id: str) -> Record:
        return self._registry.get(sandbox_id).record

    async def search(self, query: Query) -> list[Record]:
        return await self._with.records.search(query)

    async def usage(self, sandbox_id: str) -> UsageHistory:
        sandbox = self._registry.get(sandbox_id)
        if instance := sandbox.instance:
            try:
                await sandbox.usage.refresh(instance.envd.usage)
            except GuestError:
                if sandbox.instance is instance:  # otherwise it was paused or killed as we asked
                    raise
        return sandbox.usage

    # Starting.

    @_uninterrupted
    async def create(self, creation: Creation) -> Record:
        async with self._with.catalog.hold() as hold:
            template, snapshot, size = await self._starting_point(creation.template, creation.start, hold)
            defaults = snapshot.manifest.defaults
            environment = {**defaults.environment, **creation.environment}
            record = Record(
                id=new_id(),
                access_token=new_token(),
                template=template.reference.removesuffix(f":{DEFAULT_TAG}"),
                ingress=Ingress(new_token() if creation.private_ports else None, creation.host_mask),
                metadata=dict(creation.metadata),
                defaults=defaults.model_copy(update={"environment": environment}),
                size=size,
                disk_mib=snapshot.manifest.disk_mib,
                policy=creation.policy,
                egress=creation.egress,
                started_at=time.time(),
                end_at=time.time(),
                snapshot_id=snapshot.id,
            )
            return await self._start(record, snapshot, boot=creation.start.boot)

    @_uninterrupted
    async def fork(self, sandbox_id: str, count: int, timeout_s: int) -> tuple[list[Record | AgentenvError], Captured]:
        """One capture and `count` restores. Each child succeeds or fails alone."""

        async def child() -> Record | AgentenvError:
            record = parent.changed(
                id=new_id(),
                access_token=new_token(),
                ingress=Ingress(parent.ingress.traffic_token and new_token(), parent.ingress.host_mask),
                policy=parent.policy.model_copy(update={"timeout_s": timeout_s}),
                started_at=time.time(),
            )
            try:
                return await self._start(record, captured.snapshot, boot=False)
            except AgentenvError as error:
                log.error("a fork of sandbox %s failed: %s", sandbox_id, error)
                return error

        async with self._with.catalog.hold() as hold:
            async with self._registry.turn(sandbox_id) as sandbox:
                captured = await sandbox.capture(hold, memory=True)
                parent = sandbox.record
            return await asyncio.gather(*(child() for _ in range(count))), captured

    async def _start(self, record: Record, snapshot: Snapshot, *, boot: bool) -> Record:
        sandbox = Sandbox(self._with, record, State.STARTING)
        await sandbox.start(snapshot, boot=boot)
        self._registry.add(sandbox)
        log.info("sandbox %s started from %s", record.id, record.template)
        return sandbox.record

    async def _starting_point(self, reference: str, start: Start, hold: Hold) -> tuple[Template, Snapshot, Size]:
        template = await self._names.get(reference)
        snapshot = await hold.get(template.snapshot_id)
        size = self._size(snapshot.manifest.size, start)
        if not (template.sandbox_id or start.boot):
            snapshot = await self._warm.of(snapshot, size, hold)
        return template, snapshot, size

    def _size(self, usual: Size, start: Start) -> Size:
        if (start.memory_mib or 0) > (most := self._settings.max_memory_mib):
            raise InvalidError(f"a sandbox may have at most {most} MiB", hint="see sandboxes.max_memory_mib")
        return usual.with_changes(start.cpu_count, start.memory_mib)

    # Changing.

    @_uninterrupted
    async def connect(self, sandbox_id: str, timeout_s: int, start: Start) -> tuple[Record, bool]:
        """Resume it, or else extend its life if that is shorter. Also says whether it was resumed."""
        async with self._registry.turn(sandbox_id) as sandbox:
            size = self._size(sandbox.record.size, start)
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
            await sandbox.resume(timeout_s, self._size(sandbox.record.size, start), boot=start.boot)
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
            return await self._names.assign(reference, captured.snapshot.id, sandbox_id=sandbox_id), captured

    @_uninterrupted
    async def roll_back(self, sandbox_id: str, reference: str, *, boot: bool) -> None:
        async with self._with.catalog.hold() as hold, self._registry.turn(sandbox_id) as sandbox:
            _, snapshot, _ = await self._starting_point(reference, Start(boot), hold)
            await sandbox.roll_back(snapshot, boot=boot)

    @_uninterrupted
    async def kill(self, sandbox_id: str) -> None:
        async with self._registry.turn(sandbox_id) as sandbox:
            await sandbox.kill()
