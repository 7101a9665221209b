"""New sandboxes, from a template or by forking. Each finishes or is undone, even if its client has left."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

from agentenv_host.plugin.errors import AgentenvError, GuestError, MovedError, NotFoundError, WorkloadError
from agentenv_host.plugin.idempotency import Made, write_for
from agentenv_host.plugin.sandboxes import Reason
from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.plugin.startup import Envd, Starter
from agentenv_host.sandboxes import blame
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.requests import CreateRequest, child_of
from agentenv_host.sandboxes.sandbox import Sandbox, SandboxServices
from agentenv_host.state import logs, metrics
from agentenv_host.templates.resolver import Resolver
from agentenv_host.vm.capture import Captured
from agentenv_host.vm.pool import Reservation
from agentenv_host.vm.spec import VmSpec

log = logging.getLogger(__name__)

Outcome = Record | AgentenvError


class Creator:
    def __init__(
        self,
        services: SandboxServices,
        registry: Registry,
        resolver: Resolver,
        envd_of: Callable[[str], Envd],
    ) -> None:
        self._services = services
        self._registry = registry
        self._resolver = resolver
        self._envd_of = envd_of

    async def create(self, request: CreateRequest) -> Record:
        record, starter = await self._registry.run_operation("create", self._create(request))
        if starter:  # This may take minutes, so it holds no lock, and neither other starts nor a stop wait for it.
            try:
                await starter.wait_until_ready(self._envd_of(record.id))
            except Exception as error:
                io_error = await self._registry.shielded(self._kill_unready(record.id))
                raise blame.given(io_error, error) if isinstance(error, GuestError) else error from None
        return record

    async def _kill_unready(self, sandbox_id: str) -> str | None:
        """Returns how the host had failed its I/O, if it had."""
        with suppress(NotFoundError):
            async with self._registry.locked(sandbox_id) as sandbox:
                io_error = await sandbox.io_error()
                await sandbox.kill(Reason.KILLED, "it did not become ready, so its create failed")
                return io_error
        return None

    async def _create(self, asked: CreateRequest) -> tuple[Record, Starter | None]:
        vms, reviews, catalog = self._services.launcher, self._services.reviews, self._services.catalog
        with vms.reserve_id((asked.template, asked.start)) as reserved, logs.about(reserved.id):
            async with (
                reviews.approval(asked.proposal(reserved.id)) as proposal,
                catalog.lease() as lease,
                self._services.mounts.for_create(reserved.id, asked.as_amended(proposal), lease) as request,
            ):
                network = await vms.extensions.accept(request.network, request.egress)
                with metrics.phase("template"):
                    source = await self._resolver.source(request.template, request.start, lease, request.metadata)
                record = request.record(reserved.id, source).changed(network=network)
                starter, boot = self._services.starter_for(record.starting("create")), request.start.boot
                spec = record.vm_spec(source.snapshot, boot=boot, memory_from=source.memory_from, starter=starter)
                counted = self._services.quotas.starting(record.id, record.team, record.size, is_new=True)
                async with counted, vms.admit(spec) as claim, self._starting([(reserved, record)]) as (sandbox,):
                    with _logging_the_outcome(record):
                        try:
                            sandbox.attach(await vms.start(spec, claim), spec)
                        except WorkloadError as error:
                            raise await self._blamed(error, spec, source.found_id, record) from None
                return sandbox.record, starter

    async def _blamed(self, error: WorkloadError, spec: VmSpec, snapshot_id: str, record: Record) -> AgentenvError:
        """No workload has run in an image, or in the capture that the host made of it."""
        if not spec.has_been_used or await self._services.catalog.is_templates_capture(snapshot_id):
            return blame.without_workload(error)
        return blame.given(blame.after_attempt(record.io_error, None), error)

    async def fork(self, sandbox_id: str, count: int, timeout_s: int) -> tuple[list[Outcome], Captured | None]:
        """One capture and `count` restores. Each child succeeds or fails alone."""
        return await self._registry.run_operation("fork", self._fork(sandbox_id, count, timeout_s))

    async def _fork(self, sandbox_id: str, count: int, timeout_s: int) -> tuple[list[Outcome], Captured | None]:
        async def review(reserved: Reservation) -> Reservation | AgentenvError:
            try:
                proposal = record.changed(id=reserved.id).proposal("fork", timeout_s)
                await stack.enter_async_context(self._services.reviews.approval(proposal))
                counted = self._services.quotas.starting(reserved.id, record.team, record.size, is_new=True)
                await stack.enter_async_context(counted)
            except AgentenvError as error:
                return error
            return reserved

        record = (await self._registry.get(sandbox_id)).record
        async with AsyncExitStack() as stack, self._services.catalog.lease() as lease:
            reservations = [stack.enter_context(self._services.launcher.reserve_id()) for _ in range(count)]
            answers = await asyncio.gather(*map(review, reservations))
            vetoes: list[Outcome] = [answer for answer in answers if isinstance(answer, AgentenvError)]
            if not (approved := [answer for answer in answers if isinstance(answer, Reservation)]):
                return vetoes, None
            async with self._registry.locked(sandbox_id) as parent:
                captured = await parent.capture(lease, memory=True)
                new, mounts = [], self._services.mounts
                for reserved in approved:
                    child = child_of(parent.record, reserved.id, timeout_s)
                    mounting = mounts.for_fork(child, captured.snapshot.manifest, lease)
                    new.append((reserved, await stack.enter_async_context(mounting)))
            async with self._starting(new) as children:
                broken: list[WorkloadError] = []
                starts = [asyncio.create_task(self._start_child(each, captured.snapshot, broken)) for each in children]
                await asyncio.wait(starts)
                outcomes = [start.result() for start in starts]
            await self._note_unusable(sandbox_id, captured.snapshot, outcomes)
            return outcomes + vetoes, captured

    async def _note_unusable(self, parent_id: str, snapshot: Snapshot, outcomes: Sequence[Outcome]) -> None:
        """A parent without a VM is nothing but the snapshot that the host has failed to start any child from."""
        errors = [each for each in outcomes if isinstance(each, blame.HOST_ERRORS)]
        if len(errors) == len(outcomes) and not any(isinstance(error, WorkloadError) for error in errors):
            with suppress(NotFoundError, MovedError):
                async with self._registry.locked(parent_id) as parent:
                    if not parent.vm and parent.record.snapshot_id == snapshot.id:
                        await parent.note_unusable(errors[0])

    async def _start_child(self, child: Sandbox, snapshot: Snapshot, broken: list[WorkloadError]) -> Outcome:
        """Once one child has shown that the guest is `broken`, the others do not each wait to find that out."""
        starter = None if snapshot.manifest.memory else self._services.starter_for(child.record.starting("restart"))
        vms, spec = self._services.launcher, child.record.vm_spec(snapshot, boot=False, starter=starter)
        try:
            with logs.about(child.record.id), _logging_the_outcome(child.record):
                async with vms.admit(spec) as claim:
                    if broken:
                        raise WorkloadError(broken[0].message, hint=broken[0].hint)
                    child.attach(await vms.start(spec, claim), spec)
        except AgentenvError as raised:
            error = raised
            if isinstance(raised, WorkloadError):
                broken.append(raised)
                error = await self._blamed(raised, spec, snapshot.id, child.record)
            metrics.count_failure("fork", error)
            return error
        return child.record

    @asynccontextmanager
    async def _starting(self, new: Sequence[tuple[Reservation, Record]]) -> AsyncIterator[list[Sandbox]]:
        """Those that the block gives a VM are saved in one transaction, so a crash leaves no part of a fork."""
        sandboxes = [Sandbox(self._services, record) for _, record in new]
        async with AsyncExitStack() as stack:
            for (reserved, _), sandbox in zip(new, sandboxes, strict=True):
                reserved.is_published = True
                await stack.enter_async_context(self._registry.adding(sandbox))
                await stack.enter_async_context(sandbox.starting())
            await self._services.ownership.admit([sandbox.record for sandbox in sandboxes])
            yield sandboxes
            if started := [sandbox.record for sandbox in sandboxes if sandbox.vm]:
                made = Made(sandbox_ids=[record.id for record in started])
                durable = bool(started[0].volumes)  # or a power cut would lose the way to what it has flushed there
                also = self._services.outboxes.created(started, write_for(made))
                await self._services.records.save(*started, durable=durable, also=also)


@contextmanager
def _logging_the_outcome(record: Record) -> Iterator[None]:
    try:
        yield
    except AgentenvError as error:
        log.info("sandbox %s did not start: %s", record.id, error)
        raise
    log.info("sandbox %s started from %s", record.id, record.template)
