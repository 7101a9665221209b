"""A density provider that takes memory from each guest once, when the host is short of it."""

import asyncio
from contextlib import suppress

from agentenv_host.plugin.density import Balloon, Density
from agentenv_host.plugin.errors import AgentenvError


class InMemoryDensity(Density):
    name = "in-memory"

    def __init__(self, host):
        self._tasks = {}

    def balloon(self):
        return Balloon(free_page_reporting=False, deflate_on_oom=True)

    def observe(self, tenants, *, under_pressure):
        for tenant in tenants:
            if under_pressure and tenant.has_balloon and tenant not in self._tasks:
                self._tasks[tenant] = asyncio.create_task(self._reclaim(tenant))

    async def finish(self):
        while self._tasks:
            tenant, task = self._tasks.popitem()
            task.cancel()
            await asyncio.wait([task])
            with suppress(AgentenvError):
                await tenant.resize_balloon(0)

    async def _reclaim(self, tenant):
        with suppress(AgentenvError):
            memory = await tenant.memory()
            await tenant.drop_cache(memory.cold_cache)
            await tenant.resize_balloon(memory.free // 2)
