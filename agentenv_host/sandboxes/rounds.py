"""Looks for the failures that nothing announces: of guests' disks, and of observers that hang."""

from agentenv_host.chores import repeat
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.sandboxes.events import Events
from agentenv_host.sandboxes.registry import Registry

INTERVAL_S = 2


async def make_rounds(registry: Registry, storage: BlockStorage, events: Events) -> None:
    async def one_round() -> float:
        events.check_observers()
        # Before asking, so that the fault of a slot's last VM is not put down to its next.
        if instances := {instance.slot.number: instance for _, instance in registry.with_vms()}:
            faults = await storage.faults()
            registry.note_faults({instances[slot]: fault for slot, fault in faults.items() if slot in instances})
        return INTERVAL_S

    await repeat("look for I/O errors", one_round)
