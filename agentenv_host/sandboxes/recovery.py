"""Start-up: adopt the VMs that are alive, and remove what was left half made."""

import asyncio
import logging
import time
from pathlib import Path

from agentenv_host.plugin.errors import AgentenvError, ConflictError
from agentenv_host.providers import Providers
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.records import Record
from agentenv_host.sandboxes.sandbox import Machinery, Sandbox
from agentenv_host.sandboxes.slots import Slot

log = logging.getLogger(__name__)


def refuse_change_of_providers(runtime: Path, providers: Providers, *, vms_exist: bool) -> None:
    """Other providers would neither find the running VMs nor know how to clean up after them."""
    note = runtime / "providers"
    names = ", ".join(p.name for p in (providers.supervisor, providers.vmm, providers.storage, providers.network))
    if vms_exist and note.exists() and (before := note.read_text()) != names:
        raise ConflictError(
            f"sandboxes are running on {before}, and the providers are now {names}",
            hint="start the agent with the old ones, and pause or kill those sandboxes first",
        )
    note.write_text(names)


async def recover(machinery: Machinery, slots: list[Slot]) -> list[Sandbox]:
    records = {record.id: record for record in await machinery.records.all()}
    outcomes = await asyncio.gather(*(_adopt(machinery.launcher, slot, records.get(slot.sandbox_id)) for slot in slots))
    instances = {instance.slot.sandbox_id: instance for instance in outcomes if instance}
    # Only now, since a leftover slot may carry the same unit name as an adopted one.
    await asyncio.gather(
        *(
            machinery.launcher.release(slot, keep_unit=slot.sandbox_id in instances)
            for slot, instance in zip(slots, outcomes, strict=True)
            if not instance
        )
    )

    sandboxes = []
    for record in records.values():
        if instance := instances.get(record.id):
            sandboxes.append(Sandbox(machinery, record, State.RUNNING, instance))
        elif record.hibernated:
            sandboxes.append(Sandbox(machinery, record, State.HIBERNATED))
        elif record.slot is None:
            sandboxes.append(Sandbox(machinery, record, State.PAUSED))
            if not record.paused:  # between the halves of a rollback
                await sandboxes[-1].update(paused=True, end_at=time.time())
        else:
            log.warning("sandbox %s is gone: its VM stopped while no agent was running", record.id)
            await machinery.records.delete(record.id, durable=False)
    return sandboxes


async def _adopt(launcher: Launcher, slot: Slot, record: Record | None) -> Instance | None:
    if not record or record.slot != slot.number:
        return None
    try:
        instance = await launcher.adopt(slot, record.size, record.disk_mib)
    except AgentenvError as error:
        log.error("cannot adopt sandbox %s: %s", record.id, error)
        return None
    try:
        if instance:  # the last agent may have died between the record and the firewall
            await launcher.set_egress(slot, record.egress)
    except AgentenvError as error:
        log.error("sandbox %s keeps the network rules that it had: %s", record.id, error)
    return instance
