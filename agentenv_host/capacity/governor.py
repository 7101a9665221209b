"""Measures the host again and again, and has memory taken back before the kernel must."""

import asyncio
import logging

from agentenv_host.capacity.admission import Admission
from agentenv_host.capacity.balance import Pressure
from agentenv_host.capacity.hibernation import Hibernation
from agentenv_host.capacity.tenant import SandboxTenant
from agentenv_host.chores import repeat
from agentenv_host.providers import Providers
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.registry import Registry

log = logging.getLogger(__name__)

INTERVAL_S = 1
PRESSED_INTERVAL_S = 0.25
TRIM_INTERVAL_S = 2


class Governor:
    def __init__(self, providers: Providers, registry: Registry, admission: Admission, hibernation: Hibernation):
        self._providers = providers
        self._registry = registry
        self._admission = admission
        self._hibernation = hibernation
        self._tenants: dict[Instance, SandboxTenant] = {}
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
        balance = self._admission.balance()
        if balance.pressure != self._pressure:
            log.warning("memory pressure: %s, with %d MiB free", balance.pressure.name.lower(), balance.free >> 20)
        self._pressure = balance.pressure

        reports = self._providers.vmm.reports_free_pages
        self._tenants = {
            instance: self._tenants.get(instance) or SandboxTenant(sandbox, instance, vmm_reports_free_pages=reports)
            for sandbox, instance in self._registry.with_vms()
            if instance.claim.private
        }
        under_pressure = self._pressure >= Pressure.RECLAIM
        if under_pressure or not self._admission.is_saturated:  # reclaim that can wait would slow a burst
            self._providers.density.observe(self._tenants.values(), under_pressure=under_pressure)
        self._hibernation.consider_the_idle()
        return PRESSED_INTERVAL_S if self._pressure else INTERVAL_S

    async def _make_room(self) -> float:
        if self._pressure >= Pressure.HIBERNATE:
            await self._hibernation.make_room(self._pressure)
            await self._measure()
        return PRESSED_INTERVAL_S

    async def _trim(self) -> float:
        await self._providers.storage.trim_page_cache()
        return TRIM_INTERVAL_S
