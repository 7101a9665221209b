"""Gives a sandbox a new VM: resume, wake and rollback. The caller holds its lock."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from agentenv_host.plugin.errors import AgentenvError, CapacityError, ConflictError, WorkloadError
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.sandboxes import blame, lifecycle
from agentenv_host.sandboxes.lifecycle import Event, State
from agentenv_host.sandboxes.sandbox import Sandbox
from agentenv_host.vm.capacity import Claim
from agentenv_host.vm.exit_reason import GuestCrashError

log = logging.getLogger(__name__)


async def resume(sandbox: Sandbox, timeout_s: int, size: Size, *, boot: bool, is_moving: bool = False) -> None:
    """No quota refuses one that `is_moving` from a drained node, since to its client it has been running all along."""
    proposal = sandbox.record.changed(size=size).proposal("resume", timeout_s)
    quotas, record = sandbox.services.quotas, sandbox.record
    counted = nullcontext() if is_moving else quotas.starting(record.id, record.team, size, is_new=False)
    async with _restoring(sandbox, Event.RESUME, size, boot=boot), sandbox.services.reviews.approval(proposal), counted:
        await sandbox.services.ownership.lock(sandbox.record)
        try:
            await _restart(sandbox, size, timeout_s, boot=boot)
        except CapacityError:
            sandbox.services.ownership.request_upload(sandbox.record)  # so that another node can serve the retry
            raise
    log.info("sandbox %s is resumed", sandbox.record.id)


async def wake(sandbox: Sandbox, replacing: Claim | None = None) -> None:
    """Does nothing unless it is hibernated."""
    if sandbox.state is not State.HIBERNATED:
        return
    try:
        async with _restoring(sandbox, Event.WAKE, sandbox.record.size, boot=False):
            await _restart(sandbox, sandbox.record.size, None, boot=False, replacing=replacing)
    except ConflictError as error:
        raise ConflictError(error.message, hint='pause it, then resume it with "memory": false') from error


async def roll_back(sandbox: Sandbox, snapshot: Snapshot, lease: Lease, *, boot: bool) -> None:
    """A paused sandbox stays paused. A running one whose new VM fails to start is left paused.

    Between its two VMs it is hibernated, so if the agent dies there, or the host has no room for the second, its
    next request finishes the rollback.
    """
    manifest = snapshot.manifest
    await sandbox.services.mounts.check_rollback(sandbox.record, manifest, lease)
    sandbox.services.launcher.check_can_start(manifest, manifest.size, boot=boot)
    if boot and manifest.memory:
        if sandbox.state is State.PAUSED:
            raise ConflictError("the sandbox is paused", hint='roll it back, then resume it with "memory": false')
        whole_id = snapshot.id
        snapshot = await lease.add(lambda lookup: lookup(whole_id).changed(memory=None))
    await sandbox.services.launcher.check_layers(snapshot.manifest)
    if sandbox.state is State.PAUSED:
        await sandbox.services.ownership.claim(sandbox.record)
        await sandbox.record_as(snapshot, io_error=None, released=False)
        sandbox.services.ownership.notice(sandbox.record.id)
        return
    claim = sandbox.vm.claim if sandbox.vm else None
    if sandbox.state is State.HIBERNATED:
        await sandbox.record_as(snapshot, io_error=None)
    else:
        with sandbox.transition(Event.REWIND):
            await sandbox.record_as(snapshot, io_error=None, hibernated=True)
            await sandbox.stop_vm("it was rolled back to a snapshot", keep_claim=True)
    try:
        await wake(sandbox, replacing=claim)
    except BaseException as error:
        if claim:
            sandbox.services.launcher.release_claim(claim)
        if isinstance(error, CapacityError):
            log.info("sandbox %s is rolled back, and stays hibernated: %s", sandbox.record.id, error)
            return
        if sandbox.state is State.HIBERNATED:
            await sandbox.pause_hibernated()
        raise


async def _restart(
    sandbox: Sandbox, size: Size, timeout_s: float | None, *, boot: bool, replacing: Claim | None = None
) -> None:
    """From its own snapshot. Without a timeout it keeps the deadline that it has."""
    launcher, starter = sandbox.services.launcher, sandbox.services.starter_for(sandbox.record.starting("restart"))
    async with sandbox.services.catalog.lease() as lease, AsyncExitStack() as undo:
        spec = sandbox.record.changed(size=size).vm_spec(await sandbox.own_snapshot(lease), boot=boot, starter=starter)
        vm = await launcher.admit_and_start(spec, returning=timeout_s is None, replacing=replacing)
        undo.push_async_callback(launcher.stop, vm, sandbox.not_found("it could not be recorded"))
        record = sandbox.record_running_on(vm, spec, timeout_s)
        await sandbox.services.ownership.claim(sandbox.record)
        # Durably, or a power cut could turn its clock back and no client would know.
        await sandbox.save(record, durable=True)
        undo.pop_all()
        sandbox.vm = vm


@asynccontextmanager
async def _restoring(sandbox: Sandbox, event: Event, size: Size, *, boot: bool) -> AsyncIterator[None]:
    lifecycle.after(sandbox.state, event)  # this refusal, and that of another size, are the client's own doing
    try:
        with sandbox.transition(event):
            yield
    except WorkloadError as error:
        if await sandbox.services.catalog.is_templates_capture(sandbox.record.snapshot_id):  # after a rollback
            await sandbox.note_unusable(error)
            raise blame.without_workload(error) from error
        if not boot:
            await sandbox.note_unusable(None)
        if isinstance(error, GuestCrashError):
            await sandbox.end(error.ending, error.console)
            raise await sandbox.services.endings.not_found(sandbox.record.id) from error
        raise blame.given(sandbox.record.io_error, error) from None
    except AgentenvError as error:
        if isinstance(error, blame.HOST_ERRORS) or (isinstance(error, ConflictError) and size == sandbox.record.size):
            await sandbox.note_unusable(error)
        raise
