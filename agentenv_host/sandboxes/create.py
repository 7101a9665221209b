"""A new sandbox from a template or a snapshot. It starts or is undone, even if its client has left."""

from collections.abc import Callable
from contextlib import suppress

from agentenv_host.plugin.errors import GuestError, NotFoundError, WorkloadError
from agentenv_host.plugin.sandboxes import Reason
from agentenv_host.plugin.startup import Envd, Starter
from agentenv_host.sandboxes import blame, starting
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.requests import CreateRequest
from agentenv_host.sandboxes.sandbox import Sandbox, SandboxServices
from agentenv_host.state import logs, metrics
from agentenv_host.templates.resolver import Resolver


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
                sandbox = Sandbox(self._services, record)
                async with counted, vms.admit(spec) as claim, starting.published(self._registry, reserved, sandbox):
                    await self._services.ownership.admit([record])
                    with starting.logging_the_outcome(record):
                        try:
                            sandbox.attach(await vms.start(spec, claim), spec)
                        except WorkloadError as error:
                            raise await starting.blamed(catalog, error, spec, source.found_id, record) from None
                    await starting.save_new(self._services, [sandbox.record])
                return sandbox.record, starter
