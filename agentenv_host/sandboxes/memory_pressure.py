"""Polls host memory, and reclaims from guests before the OOM killer runs."""

import asyncio
import dataclasses
import logging

from agentenv_host.plugin.density import Density, GuestMemory, Tenant
from agentenv_host.plugin.errors import GuestError
from agentenv_host.plugin.periodic import repeat
from agentenv_host.sandboxes.hibernation import Hibernation
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Sandbox
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.backends import Backends
from agentenv_host.vm.capacity import Pressure
from agentenv_host.vm.running import RunningVm

log = logging.getLogger(__name__)

INTERVAL_S = 1
PRESSED_INTERVAL_S = 0.25
TRIM_INTERVAL_S = 2


class MemoryMonitor:
    def __init__(
        self, backends: Backends, density: Density, registry: Registry, admission: Admission, hibernation: Hibernation
    ) -> None:
        self._backends = backends
        self._density = density
        self._registry = registry
        self._admission = admission
        self._hibernation = hibernation
        self._guests: dict[RunningVm, _Guest] = {}
        self._pressure = Pressure.NONE

    async def run_forever(self) -> None:
        """Each loop may wait long for a guest or a disk, which must not hold up the others."""
        await asyncio.gather(
            repeat("measure the host", self._measure),
            repeat("make room", self._make_room),
            repeat("trim the page cache", self._trim),
        )

    async def _measure(self) -> float:
        await self._admission.measure()
        capacity = self._admission.capacity()
        if capacity.pressure != self._pressure:
            log.warning("memory pressure: %s, with %d MiB free", capacity.pressure.name.lower(), capacity.free >> 20)
        self._pressure = capacity.pressure

        reports = self._backends.vmm.reports_free_pages
        self._guests = {
            vm: self._guests.get(vm) or _Guest(sandbox, vm, vmm_reports_free_pages=reports)
            for sandbox, vm in self._registry.with_vms()
            if vm.claim.private
        }
        under_pressure = self._pressure >= Pressure.RECLAIM
        if under_pressure or not self._admission.is_saturated:  # reclaim that can wait would slow a burst
            self._density.observe(self._guests.values(), under_pressure=under_pressure)
        self._hibernation.hibernate_idle()
        return PRESSED_INTERVAL_S if self._pressure else INTERVAL_S

    async def _make_room(self) -> float:
        if self._pressure >= Pressure.HIBERNATE:
            await self._hibernation.make_room(self._pressure)
            await self._measure()
        return PRESSED_INTERVAL_S

    async def _trim(self) -> float:
        await self._backends.storage.trim_page_cache()
        return TRIM_INTERVAL_S


class _Guest(Tenant):
    """A running sandbox, as the density provider sees it."""

    def __init__(self, sandbox: Sandbox, vm: RunningVm, *, vmm_reports_free_pages: bool) -> None:
        self._sandbox = sandbox
        self._vm = vm
        balloon = vm.slot.platform.balloon
        self.sandbox_id = sandbox.record.id
        self.initial_bytes = vm.claim.initial
        self.has_balloon = balloon is not None
        self.reports_free_pages = vmm_reports_free_pages and bool(balloon and balloon.free_page_reporting)

    @property
    def private_bytes(self) -> int:
        return self._vm.claim.private

    @property
    def traffic_at(self) -> float:
        return self._sandbox.traffic.changed_at

    async def memory(self) -> GuestMemory:
        memory = await self._vm.while_alive(self._vm.envd.memory())
        if not all(0 <= size <= self._vm.claim.memory for size in dataclasses.astuple(memory)):
            raise GuestError("the guest's report of its memory makes no sense")
        return memory

    async def is_computing(self) -> bool:
        return (await self._vm.while_alive(self._vm.envd.activity())).computing

    async def drop_cache(self, size_bytes: int) -> None:
        await self._vm.while_alive(self._vm.envd.drop_cache(size_bytes))

    async def resize_balloon(self, size_bytes: int) -> None:
        await self._vm.resize_balloon(size_bytes)
