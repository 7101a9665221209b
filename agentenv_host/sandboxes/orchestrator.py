"""The operations that clients ask for. Each finishes, or is undone, even if its client has left."""

import asyncio
import functools
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from agentenv_host.ids import new_id, new_token
from agentenv_host.plugin.errors import AgentenvError, ConflictError, GuestError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.proxy import Ingress
from agentenv_host.sandboxes.capture import Captured
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.origins import Cold, Origins, Start
from agentenv_host.sandboxes.records import Policy, Query, Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Machinery, Sandbox
from agentenv_host.sandboxes.usage import UsageHistory
from agentenv_host.snapshots.catalog import Snapshot
from agentenv_host.templates.names import Template, TemplateNames, split_reference

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Creation:
    template: str
    policy: Policy
    start: Start = field(default_factory=Start)
    cold: Cold | None = None
    """With it, `template` is any image, and is booted."""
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
    def __init__(self, machinery: Machinery, registry: Registry, names: TemplateNames, origins: Origins) -> None:
        self._with = machinery
        self._registry = registry
        self._names = names
        self._origins = origins

    # Looking.

    def get(self, sandbox_id: str) -> Record:
        return self._registry.get(sandbox_id).record

    def count_by_state(self) -> Counter[State]:
        return Counter(sandbox.state for sandbox in self._registry)

    async def search(self, query: Query) -> list[Record]:
        return await self._with.records.search(query)

    async def usage(self, sandbox_id: str) -> UsageHistory:
        sandbox = self._registry.get(sandbox_id)
        if instance := sandbox.instance:
            try:
                await sandbox.usage.refresh(lambda: instance.while_alive(instance.envd.usage()))
            except GuestError:
                if sandbox.instance is instance:  # otherwise it was paused or killed as we asked
                    raise
        return sandbox.usage

    # Starting.

    @_uninterrupted
    async def create(self, creation: Creation) -> Record:
        async with self._with.catalog.hold() as hold:
            name, snapshot, size = await (
                self._origins.cold(creation.template, creation.start, creation.cold, hold)
                if creation.cold
                else self._origins.of(creation.template, creation.start, hold, creation.metadata)
            )
            defaults = snapshot.manifest.defaults
            environment = {**defaults.environment, **creation.environment}
            record = Record(
                id=new_id(),
                access_token=new_token(),
                template=name,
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
        self._registry.get(sandbox_id)  # before any pull
        async with self._with.catalog.hold() as hold:
            _, snapshot, _ = await self._origins.of(reference, Start(boot), hold)
            async with self._registry.turn(sandbox_id) as sandbox:
                await sandbox.roll_back(snapshot, boot=boot)

    @_uninterrupted
    async def kill(self, sandbox_id: str) -> None:
        async with self._registry.turn(sandbox_id) as sandbox:
            await sandbox.kill()
