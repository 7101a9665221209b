"""Takes a snapshot of a sandbox: capture, pause and hibernate. The caller holds its lock."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agentenv_host.plugin.errors import BusyError, ConflictError, DamagedError, GuestError, HostError
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.sandboxes import blame
from agentenv_host.sandboxes.endings import explain
from agentenv_host.sandboxes.lifecycle import Event, State
from agentenv_host.sandboxes.restore import wake
from agentenv_host.sandboxes.sandbox import Sandbox
from agentenv_host.vm.capture import Captured


async def capture(sandbox: Sandbox, lease: Lease, *, memory: bool) -> Captured:
    """A sandbox without a VM already is a snapshot, and gives that."""
    launcher, capturer, defaults = sandbox.services.launcher, sandbox.services.capturer, sandbox.record.defaults
    if not memory:
        await wake(sandbox)
    if not sandbox.vm:
        if sandbox.record.paused_with_memory and not memory:
            raise ConflictError("a sandbox paused with its memory has not synced its disk", hint="resume it first")
        try:
            await launcher.check_layers((snapshot := await sandbox.own_snapshot(lease)).manifest)
        except DamagedError as error:
            await sandbox.note_unusable(error)
            raise
        return Captured(snapshot, sandbox.record.lineage, 0)
    taking = capturer.capture(sandbox.vm, sandbox.record.lineage, defaults, lease, memory=memory)
    async with _capturing(sandbox, Event.CAPTURE), taking as captured:
        await launcher.check_layers(manifest := captured.snapshot.manifest)
        await sandbox.update(
            snapshot_id=captured.lineage.disk,
            memory_snapshot_id=captured.lineage.memory,
            io_error=await sandbox.io_error(),
            uppers=await launcher.uppers_of(sandbox.vm.slot, manifest, sandbox.record.written_paths),
        )
    return captured


async def pause(
    sandbox: Sandbox, *, memory: bool, require_healthy: bool = False, reason: str = "it is paused"
) -> Captured:
    """Its open streams end with `reason`."""
    await sandbox.services.launcher.ensure_ended(sandbox.record.id)
    if sandbox.state is State.HIBERNATED and memory:
        async with sandbox.services.catalog.lease() as lease:
            captured = await capture(sandbox, lease, memory=True)
        await sandbox.pause_hibernated()
        return captured
    await wake(sandbox)
    async with _capturing(sandbox, Event.PAUSE):
        if require_healthy and not await sandbox.running().envd.is_healthy():
            raise BusyError("the guest's envd is not answering", hint="try again, or pause without that condition")
        return await _capture_and_stop(sandbox, reason, memory=memory, paused=True, end_at=time.time())


async def hibernate(sandbox: Sandbox, why: str) -> None:
    async with _capturing(sandbox, Event.HIBERNATE):
        reason = f"it was hibernated because {why}, and its next request wakes it"
        await _capture_and_stop(sandbox, reason, memory=True, hibernated=True)


async def _capture_and_stop(sandbox: Sandbox, reason: str, *, memory: bool, **fields: Any) -> Captured:
    capturer, vm, defaults = sandbox.services.capturer, sandbox.running(), sandbox.record.defaults
    if memory:  # such a capture hardly waits for a sync, and a later kill would lose what is left in memory
        await sandbox.services.mounts.sync(sandbox.record, vm)
    async with sandbox.services.catalog.lease() as lease:
        async with capturer.capture(vm, sandbox.record.lineage, defaults, lease, memory=memory, last=True) as captured:
            await sandbox.services.launcher.check_layers(captured.snapshot.manifest)
            await sandbox.record_as(captured.snapshot, io_error=await sandbox.io_error(), **fields)
        await sandbox.stop_vm(reason)
    return captured


@asynccontextmanager
async def _capturing(sandbox: Sandbox, event: Event) -> AsyncIterator[None]:
    try:
        with sandbox.transition(event):
            yield
    except (GuestError, HostError) as error:
        if not sandbox.vm or isinstance(error, BusyError):
            raise
        if isinstance(error, DamagedError):
            await sandbox.note_unusable(error)
            raise
        if not await sandbox.vm.is_ending():
            raise blame.given(await sandbox.io_error(), error) from None
        ending = await sandbox.end_after_exit()
        if ending.host_fault:
            raise HostError(f"{error.message}, and {explain(ending)}") from error
        raise await sandbox.services.endings.not_found(sandbox.record.id) from error
