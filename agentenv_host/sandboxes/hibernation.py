"""Chooses the sandboxes that give up their VM until their next request."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from agentenv_host.plugin.errors import AgentenvError, GuestError, NotFoundError
from agentenv_host.sandboxes.capture import hibernate
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Sandbox
from agentenv_host.state import metrics
from agentenv_host.state.config import Config
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.capacity import Pressure
from agentenv_host.vm.running import RunningVm

log = logging.getLogger(__name__)

PARALLEL_CAPTURES = 2
RETRY_S = 30
CANDIDATES_ASKED = 16
ANSWER_TIMEOUT_S = 2


class Hibernation:
    def __init__(self, registry: Registry, admission: Admission, config: Config) -> None:
        self._registry = registry
        self._admission = admission
        self._config = config
        self._scale = config.agent.timeout_scale
        self._captures = asyncio.Semaphore(PARALLEL_CAPTURES)
        self._busy_at = weakref.WeakKeyDictionary[RunningVm, float]()
        self._failed_at = weakref.WeakKeyDictionary[RunningVm, float]()
        self._considered: set[Sandbox] = set()

    def hibernate_idle(self) -> None:
        for sandbox, vm in self._running():
            after_s = sandbox.record.policy.hibernate_after_s
            after_s = self._config.sandboxes.hibernate_after_s if after_s is None else after_s
            idle_s = time.monotonic() - max(sandbox.traffic.changed_at, self._busy_at.get(vm, 0))
            if 0 < after_s <= idle_s and not sandbox.traffic.open_count and sandbox not in self._considered:
                self._considered.add(sandbox)
                self._registry.shielded(self._hibernate_if_idle(sandbox, vm))

    async def _hibernate_if_idle(self, sandbox: Sandbox, vm: RunningVm) -> None:
        traffic, seen_at = sandbox.traffic, sandbox.traffic.changed_at

        def still_idle() -> bool:
            return traffic.changed_at == seen_at and not traffic.open_count

        try:
            async with self._captures:
                if self._registry.closing:
                    return
                if await self._is_busy(vm):
                    self._busy_at[vm] = time.monotonic()
                else:
                    await self._hibernate(sandbox, vm, "it was idle", still_idle)
        finally:
            self._considered.remove(sandbox)

    async def make_room(self, pressure: Pressure) -> None:
        """Hibernates one: the longest idle, if any is. A busy one is better hibernated than left to the OOM killer."""
        room = self._admission.capacity().host.memory_available  # a capture first copies the pages
        candidates = [
            (sandbox, vm)
            for sandbox, vm in self._running()
            if vm.claim.private < room and (pressure is Pressure.EMERGENCY or not sandbox.traffic.open_count)
        ]
        candidates.sort(key=lambda pair: (pair[0].traffic.open_count > 0, pair[0].traffic.changed_at))
        if not (candidates := candidates[:CANDIDATES_ASKED]):
            return
        busy = await asyncio.gather(*(self._is_busy(vm) for _, vm in candidates))
        sandbox, vm = candidates[busy.index(False) if False in busy else 0]

        def still_possible() -> bool:
            return pressure is Pressure.EMERGENCY or not sandbox.traffic.open_count

        await self._registry.shielded(self._hibernate(sandbox, vm, "the host is short of memory", still_possible))

    def _running(self) -> list[tuple[Sandbox, RunningVm]]:
        retry_before = time.monotonic() - RETRY_S
        return [
            (sandbox, vm)
            for sandbox, vm in self._registry.with_vms()
            if sandbox.state is State.RUNNING
            if vm not in self._failed_at or self._failed_at[vm] < retry_before
        ]

    async def _is_busy(self, vm: RunningVm) -> bool:
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S * self._scale):
                activity = await vm.while_alive(vm.envd.activity())
        except (GuestError, TimeoutError):
            return True
        return bool(activity.commands or activity.connections or activity.computing)

    async def _hibernate(self, sandbox: Sandbox, vm: RunningVm, why: str, still_right: Callable[[], bool]) -> None:
        try:
            with suppress(NotFoundError):
                async with self._registry.locked(sandbox.record.id):
                    if sandbox.vm is vm and still_right():
                        with metrics.operation("hibernate"):
                            await hibernate(sandbox, why)
                            log.info("sandbox %s is hibernated: %s", sandbox.record.id, why)
        except AgentenvError as error:
            self._failed_at[vm] = time.monotonic()
            log.error("cannot hibernate sandbox %s: %s", sandbox.record.id, error)
