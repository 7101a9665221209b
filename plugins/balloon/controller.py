"""The balloon controller. In each reclaim round a guest drops its page cache, and its balloon inflates and deflates."""

import asyncio
import logging
import time
from collections.abc import Collection

from pydantic import Field

from agentenv_host.plugin.density import Balloon, Density, Tenant
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.host import Host, Settings
from agentenv_plugins.balloon import policy
from agentenv_plugins.balloon.policy import History, Inflation

log = logging.getLogger(__name__)

POLL_S = 0.2
MAX_STALL_S = 2
MAX_INFLATION_S = 120


class BalloonSettings(Settings):
    table = "balloon"
    live = True
    enabled: bool = True
    free_page_reporting: bool = True
    idle_s: float = Field(default=20, gt=0)
    parallel_rounds: int = Field(default=8, ge=1)


class BalloonDensity(Density):
    name = "balloon"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._scale = host.timeout_scale
        self._histories: dict[Tenant, History] = {}
        self._rounds: dict[Tenant, asyncio.Task[None]] = {}

    @property
    def _settings(self) -> BalloonSettings:
        return self._host.settings(BalloonSettings)

    def balloon(self) -> Balloon | None:
        if not self._settings.enabled:
            return None
        return Balloon(free_page_reporting=self._settings.free_page_reporting, deflate_on_oom=True)

    def observe(self, tenants: Collection[Tenant], *, under_pressure: bool) -> None:
        now, settings = time.monotonic(), self._settings
        self._histories = {
            tenant: self._history_of(tenant, now).with_sample(tenant.private_bytes, now)
            for tenant in tenants
            if settings.enabled and tenant.has_balloon
        }
        due = [
            (history.level - history.low, tenant)
            for tenant, history in self._histories.items()
            if tenant not in self._rounds
            and policy.is_due(history, tenant.traffic_at, now, settings.idle_s, under_pressure=under_pressure)
        ]
        due.sort(key=lambda pair: -pair[0])
        for _, tenant in due[: max(settings.parallel_rounds - len(self._rounds), 0)]:
            self._rounds[tenant] = asyncio.create_task(self._run_round(tenant, under_pressure))

    async def finish(self) -> None:
        if rounds := list(self._rounds.values()):
            for task in rounds:
                task.cancel()
            await asyncio.wait(rounds)

    def _history_of(self, tenant: Tenant, now: float) -> History:
        return self._histories.get(tenant) or History(tenant.initial_bytes, tenant.initial_bytes, now)

    async def _run_round(self, tenant: Tenant, under_pressure: bool) -> None:
        finished = False
        try:
            finished = await self._reclaim(tenant, under_pressure)
        except (AgentenvError, TimeoutError) as error:
            log.info(
                "no memory was taken back from sandbox %s: %s", tenant.sandbox_id, str(error) or "it took too long"
            )
        finally:
            del self._rounds[tenant]
        if history := self._histories.get(tenant):
            self._histories[tenant] = history.after_round(tenant.private_bytes, time.monotonic(), finished=finished)

    async def _reclaim(self, tenant: Tenant, under_pressure: bool) -> bool:
        traffic_at, in_use = tenant.traffic_at, await tenant.is_computing()
        if (in_use or tenant.traffic_at != traffic_at) and not under_pressure:
            return False
        await tenant.drop_cache(policy.cache_to_drop(await tenant.memory(), in_use=in_use))

        memory = await tenant.memory()
        step = policy.next_step(Inflation.start(memory, reports_free_pages=tenant.reports_free_pages), memory, 0)
        try:
            async with asyncio.timeout(MAX_INFLATION_S * self._scale):
                while step and step.stalled_s < MAX_STALL_S * self._scale:
                    if tenant.traffic_at != traffic_at and not under_pressure:
                        return False
                    await tenant.resize_balloon(step.target)
                    await asyncio.sleep(POLL_S * self._scale)
                    step = policy.next_step(step, await tenant.memory(), POLL_S * self._scale)
        finally:
            await tenant.resize_balloon(0)
        return step is None and not in_use
