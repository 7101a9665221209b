"""The suite for density providers."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable

import pytest_asyncio

from agentenv_host.plugin.density import Density
from agentenv_host.testing.provider import ProviderSuite
from agentenv_host.testing.tenants import NEEDED, TOTAL, ModelTenant

MORE_MEASUREMENTS = 25
"""How long a provider that has begun its work is watched for more."""


class DensitySuite(ProviderSuite[Density]):
    @pytest_asyncio.fixture
    async def tenant(self, provider: Density) -> AsyncIterator[ModelTenant]:
        """It has a balloon if the provider asks for one."""
        yield ModelTenant("first", has_balloon=provider.balloon() is not None)
        await self.in_time(provider.finish(), "finish returns")

    async def press(self, tenants: list[ModelTenant], condition: Callable[[], object], what: str) -> None:
        """Report a host that is short of memory, again and again."""

        async def measure() -> object:
            self._latest.observe(tenants, under_pressure=True)
            return condition()

        await self.until(measure, what)

    async def press_on(self, tenants: list[ModelTenant], unless: Callable[[], object] = bool) -> None:
        left = iter(range(MORE_MEASUREMENTS, -1, -1))
        await self.press(tenants, lambda: unless() or not next(left), "further measurements")

    async def test_it_takes_memory_back_but_none_that_the_guest_needs(self, tenant: ModelTenant) -> None:
        await self.press([tenant], lambda: tenant.has_given_memory, "it takes memory from an idle guest")
        await self.press_on([tenant])
        assert all(0 <= target <= TOTAL - NEEDED for target in tenant.targets)

    async def test_it_resizes_no_balloon_that_a_guest_lacks(self, tenant: ModelTenant) -> None:
        """A VM keeps the devices of its snapshot, whatever the provider would choose now."""
        bare = ModelTenant("bare", has_balloon=False)
        await self.press([bare, tenant], lambda: tenant.has_given_memory, "it takes memory from an idle guest")
        await self.press_on([bare, tenant])
        assert bare.targets == [0]

    async def test_guests_that_fail_or_hang_harm_no_other(self, provider: Density, tenant: ModelTenant) -> None:
        failing, hanging = (ModelTenant(name, has_balloon=tenant.has_balloon) for name in ("failing", "hanging"))
        failing.fails = hanging.hangs = True
        escaped: list[object] = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: escaped.append(context.get("exception")))

        await self.press([failing, hanging], lambda: failing.calls and hanging.calls, "it asks both guests")
        await self.press([failing, hanging, tenant], lambda: tenant.has_given_memory, "it turns to the sound guest")
        await self.in_time(provider.finish(), "finish returns")
        gc.collect()  # a task's error is reported as the task is collected
        assert escaped == []

    async def test_finish_ends_its_tasks_and_empties_every_balloon(
        self, provider: Density, tenant: ModelTenant
    ) -> None:
        before = asyncio.all_tasks()
        await self.press([tenant], lambda: tenant.has_given_memory, "it takes memory from an idle guest")
        await self.press_on([tenant], unless=lambda: tenant.targets[-1])
        tenant.hangs = True
        await self.in_time(provider.finish(), "finish returns")
        assert tenant.targets[-1] == 0
        assert asyncio.all_tasks() <= before
