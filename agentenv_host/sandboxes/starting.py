"""The steps that a create and a fork's children share."""

import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from agentenv_host.plugin.errors import AgentenvError, WorkloadError
from agentenv_host.plugin.idempotency import Made, write_for
from agentenv_host.sandboxes import blame
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Sandbox, SandboxServices
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.vm.pool import Reservation
from agentenv_host.vm.spec import VmSpec

log = logging.getLogger(__name__)


@asynccontextmanager
async def published(registry: Registry, reserved: Reservation, sandbox: Sandbox) -> AsyncIterator[None]:
    """Observers see it as starting. The block gives it a VM and saves it, or else it is gone."""
    reserved.is_published = True
    async with registry.adding(sandbox), sandbox.starting():
        yield


async def save_new(services: SandboxServices, records: Sequence[Record], elsewhere: Sequence[str] = ()) -> None:
    """In one transaction, so a crash leaves no part of a fork. A retry must undo the children `elsewhere` too."""
    if ids := [*(record.id for record in records), *elsewhere]:
        durable = any(
            record.volumes for record in records
        )  # or a power cut would lose the way to what is flushed there
        also = services.outboxes.created(records, write_for(Made(sandbox_ids=ids)))
        await services.records.save(*records, durable=durable, also=also)


async def blamed(catalog: Catalog, error: WorkloadError, spec: VmSpec, snapshot_id: str, new: Record) -> AgentenvError:
    """No workload has run in an image, or in the capture that the host made of it."""
    if not spec.has_been_used or await catalog.is_templates_capture(snapshot_id):
        return blame.without_workload(error)
    return blame.given(blame.after_attempt(new.io_error, None), error)


@contextmanager
def logging_the_outcome(record: Record) -> Iterator[None]:
    try:
        yield
    except AgentenvError as error:
        log.info("sandbox %s did not start: %s", record.id, error)
        raise
    log.info("sandbox %s started from %s", record.id, record.template)
