"""Ends a slot's VMM and removes its jail, disks and network. Whatever fails is tried again until it works.

A slot stays claimed until all of that is gone, so if the agent exits first, the next one finishes the work.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from agentenv_host.plugin.errors import AgentenvError, HostError
from agentenv_host.plugin.tasks import Tasks
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.state import logs, metrics
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.backends import Backends
from agentenv_host.vm.capacity import Claim
from agentenv_host.vm.slots import Slot, SlotTable

log = logging.getLogger(__name__)

RETRY_S = 5
_Work = Coroutine[Any, Any, None]


@dataclass(frozen=True)
class _Survivor:
    """A VMM that could not be ended. It counts against the host's capacity until it is."""

    slot: Slot
    claim: Claim
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Teardown:
    def __init__(self, backends: Backends, slots: SlotTable, admission: Admission, catalog: Catalog) -> None:
        self._backends = backends
        self._slots = slots
        self._admission = admission
        self._catalog = catalog
        self._tasks = Tasks()
        self._survivors: dict[int, _Survivor] = {}
        self._uncleared: list[Slot] = []

    async def stop(self, slot: Slot, claim: Claim, recycle: Callable[[], _Work] | None = None) -> None:
        """Returns once the VMM has ended, or raises. The rest follows in the background: `recycle`, or else `clear`."""
        await self._end_vmm(slot, claim)
        self._in_background(slot, recycle() if recycle else self.clear(slot))

    async def release(self, slot: Slot) -> None:
        """Waits for all of it. A failure is only logged, since this undoes work that has an error of its own."""
        with suppress(HostError):
            await self._end_vmm(slot, Claim(0, 0))
            await self.clear(slot)

    def release_later(self, slot: Slot) -> None:
        """Only for a slot whose id will never be started again, since the unit is named after that."""
        self._in_background(slot, self.release(slot))

    async def clear(self, slot: Slot) -> None:
        """Removes all but the VMM."""
        try:
            await self._backends.jail_of(slot).remove()
            await self._backends.storage.release(slot.number)
            self._catalog.note_release()
            await self._backends.network.release(slot.number)
        except BaseException as error:
            self._uncleared.append(slot)
            if not isinstance(error, AgentenvError | OSError):
                raise
            log.error("cannot clean up slot %d of %s: %s", slot.number, slot.vm_id, error)
            return
        try:  # apart, since a cancelled transaction may still commit, and the slot then be another's
            await self._slots.free(slot)
        except AgentenvError as error:
            self._uncleared.append(slot)
            log.error("cannot free slot %d of %s: %s", slot.number, slot.vm_id, error)

    async def ensure_ended(self, vm_id: str | None = None) -> None:
        """Tries again to end the VMM of that id, or of any id, if an earlier try failed. Raises if it still runs."""
        for survivor in [each for each in self._survivors.values() if vm_id in (None, each.slot.vm_id)]:
            async with survivor.lock:
                if self._survivors.get(survivor.slot.number) is survivor:
                    await self.stop(survivor.slot, survivor.claim)
                    self._admission.release(self._survivors.pop(survivor.slot.number).claim)

    async def retry(self) -> float:
        """A periodic task."""
        while self._uncleared:
            self._in_background(slot := self._uncleared.pop(), self.clear(slot))
        for survivor in list(self._survivors.values()):
            with suppress(HostError):
                await self.ensure_ended(survivor.slot.vm_id)
        return RETRY_S

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    async def finish(self) -> None:
        """Waits for the work in the background, but not for retries."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _end_vmm(self, slot: Slot, claim: Claim) -> None:
        try:
            await self._backends.supervisor.end(slot.unit)
        except BaseException as error:
            self._admission.adopt(self._survivors.setdefault(slot.number, _Survivor(slot, replace(claim))).claim)
            if not isinstance(error, AgentenvError | OSError):
                raise
            log.error("cannot end the VMM in slot %d of %s: %s", slot.number, slot.vm_id, error)
            raise HostError(f"the VMM of {slot.vm_id} may still run: {error}", hint="the agent keeps trying") from error

    def _in_background(self, slot: Slot, work: _Work) -> None:
        async def timed() -> None:
            with logs.about(slot.vm_id), metrics.operation("clear"):
                await work

        self._tasks.start(timed(), contextvars.Context())
