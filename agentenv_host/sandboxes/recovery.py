"""Start-up: adopts the VMs that are alive, ends the sandboxes of those that are not, and removes leftover slots."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from agentenv_host.plugin.errors import AgentenvError, ConflictError, DamagedError
from agentenv_host.plugin.files import write_whole
from agentenv_host.plugin.sandboxes import Ending, Reason
from agentenv_host.plugin.supervisor import Line
from agentenv_host.sandboxes.endings import EndedSandbox
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.sandbox import Sandbox, SandboxServices
from agentenv_host.state import logs, metrics
from agentenv_host.vm.backends import Backends
from agentenv_host.vm.launcher import Launcher
from agentenv_host.vm.running import RunningVm
from agentenv_host.vm.slots import Slot
from agentenv_host.vm.teardown import Teardown

log = logging.getLogger(__name__)

PARALLEL_ADOPTIONS = 32
"""Each has a deadline, which must not run while it waits for thousands of others."""

_Outcome = RunningVm | tuple[Ending, list[Line]]
_HOST_RESTARTED = Ending(Reason.NODE_LOST, "its host lost power or was restarted")
_RECORD_LOST = Ending(Reason.IO_ERROR, *["its record on the host was damaged"] * 2)


@contextmanager
def taking_over(runtime: Path, providers: Backends, *, vms_exist: bool) -> Iterator[bool]:
    """Says whether the host has restarted since an agent last got to the end of this block.

    Refuses other providers than that agent's, which would neither find its VMs nor know how to clean up after them.
    """
    note = runtime / "providers"
    names = ", ".join(p.name for p in (providers.supervisor, providers.vmm, providers.storage, providers.network))
    if vms_exist and note.exists() and (before := note.read_text()) != names:
        raise ConflictError(
            f"sandboxes are running on {before}, and the providers are now {names}",
            hint="start the agent with the old ones, and pause or kill those sandboxes first",
        )
    yield not note.exists()
    write_whole(note, names, durable=False)


async def recover(
    services: SandboxServices, teardown: Teardown, slots: list[Slot], *, host_restarted: bool
) -> list[Sandbox]:
    by_number, limit = {slot.number: slot for slot in slots}, asyncio.Semaphore(PARALLEL_ADOPTIONS)

    async def recovered(record: Record) -> Sandbox:
        if record.slot is None:
            return Sandbox(services, record)
        with logs.about(record.id):
            slot = None if host_restarted else by_number.get(record.slot)
            async with limit:
                outcome = await _adopt(services.launcher, slot, record) if slot else (_HOST_RESTARTED, [])
            if isinstance(outcome, RunningVm):
                log.info("sandbox %s is adopted", record.id)
                return Sandbox(services, record, outcome)
            sandbox = Sandbox(services, record)
            try:
                await sandbox.end(*outcome)
            except AgentenvError as error:
                log.error("cannot end sandbox %s yet, so it keeps its disks and volumes: %s", record.id, error)
                sandbox.retry_end = partial(end_later, sandbox, *outcome)
            return sandbox

    async def end_later(sandbox: Sandbox, ending: Ending, console: list[Line]) -> None:
        await sandbox.end(ending, console)
        for slot in slots:
            if (slot.vm_id, slot.number) == (sandbox.record.id, sandbox.record.slot):
                await teardown.release(slot)

    with metrics.operation("recover"):
        sandboxes = await asyncio.gather(*map(recovered, await _readable_records(services)))
        kept = {each.record.id: each.record.slot for each in sandboxes if each.vm or each.retry_end}
        # A leftover slot may carry the same unit name as an adopted one.
        await asyncio.gather(
            *(
                teardown.clear(slot) if slot.vm_id in kept else teardown.release(slot)
                for slot in slots
                if kept.get(slot.vm_id) != slot.number
            )
        )
    return [sandbox for sandbox in sandboxes if sandbox.state is not State.GONE]


async def _readable_records(services: SandboxServices) -> list[Record]:
    """Ends the sandboxes of the others. Their VMs are then leftovers."""
    try:
        return await services.records.all()
    except DamagedError:
        for lost in await services.records.blank_unreadable():
            ended = EndedSandbox(**vars(lost), ending=_RECORD_LOST)
            await services.endings.add(ended, durable=True, also=services.outboxes.lost(ended))
    return await services.records.all()


async def _adopt(launcher: Launcher, slot: Slot, record: Record) -> _Outcome:
    """If the supervisor cannot be asked, the agent does not start: that is no reason to end a sandbox."""
    if not (process := await launcher.find(slot)):
        return await launcher.explain_exit(slot, None)
    try:
        vm = await launcher.adopt(slot, process, record.size, record.disk_mib)
    except AgentenvError as error:
        log.error("cannot adopt sandbox %s: %s", record.id, error)
        ending = Ending(Reason.VMM_FAILURE, "its VMM did not answer a restarted agent")
        return ending, await launcher.console(record.id)
    try:
        # The last agent may have died between the record and this.
        await launcher.set_egress(vm, record.egress, record.network)
    except AgentenvError as error:
        log.error("sandbox %s keeps the network rules that it had: %s", record.id, error)
    return vm
