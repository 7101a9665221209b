"""A running sandbox, as the density provider sees it."""

import dataclasses

from agentenv_host.plugin.density import GuestMemory, Tenant
from agentenv_host.plugin.errors import GuestError
from agentenv_host.sandboxes.instance import Instance
from agentenv_host.sandboxes.sandbox import Sandbox


class SandboxTenant(Tenant):
    def __init__(self, sandbox: Sandbox, instance: Instance, *, vmm_reports_free_pages: bool) -> None:
        self._sandbox = sandbox
        self._instance = instance
        balloon = instance.slot.platform.balloon
        self.sandbox_id = sandbox.record.id
        self.initial_bytes = instance.claim.initial
        self.has_balloon = balloon is not None
        self.reports_free_pages = vmm_reports_free_pages and bool(balloon and balloon.free_page_reporting)

    @property
    def private_bytes(self) -> int:
        return self._instance.claim.private

    @property
    def traffic_at(self) -> float:
        return self._sandbox.traffic.changed_at

    async def memory(self) -> GuestMemory:
        memory = await self._instance.while_alive(self._instance.envd.memory())
        if not all(0 <= size <= self._instance.claim.memory for size in dataclasses.astuple(memory)):
            raise GuestError("the guest's report of its memory makes no sense")
        return memory

    async def is_computing(self) -> bool:
        return (await self._instance.while_alive(self._instance.envd.activity())).computing

    async def drop_cache(self, size_bytes: int) -> None:
        await self._instance.while_alive(self._instance.envd.drop_cache(size_bytes))

    async def resize_balloon(self, size_bytes: int) -> None:
        await self._instance.resize_balloon(size_bytes)
