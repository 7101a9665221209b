"""Draining the host. It stays drained across restarts of the agent, until that is undone or the host restarts.

In a cluster, running sandboxes first move a few at a time, while the rest run on. Whatever is left is then paused.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress

from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.errors import AgentenvError, HostError, MovedError, NotFoundError, host_failure
from agentenv_host.plugin.runtime import RUNTIME_ROOT
from agentenv_host.sandboxes.capture import capture, pause
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.sandbox import Sandbox
from agentenv_host.state import metrics
from agentenv_host.state.config import Config
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.teardown import Teardown

log = logging.getLogger(__name__)

PARALLEL_PAUSES = 4
PARALLEL_MOVES = 8
POLL_S = 0.02

_MOVING = "it is moving to another node, where it runs on; connect to it again"

Timeouts = dict[str, int | None]
"""How much longer each paused sandbox was to run. None if it was paused already."""


class Drain:
    def __init__(
        self,
        tag: str,
        registry: Registry,
        admission: Admission,
        teardown: Teardown,
        cluster: Cluster | None,
        config: Config,
    ) -> None:
        self._teardown = teardown
        self._cluster = cluster
        self._config = config
        self._mark = RUNTIME_ROOT / f"{tag}.drained"  # the home's own folder there goes when its last VM does
        self._registry = registry
        self._admission = admission
        self._emptying = asyncio.Lock()
        self._pauses, self._moves = asyncio.Semaphore(PARALLEL_PAUSES), asyncio.Semaphore(PARALLEL_MOVES)
        admission.set_drained(self._mark.exists())

    async def begin(self) -> None:
        """Returns once all are paused and, in a cluster, moved. One that fails does not hold up the rest."""
        with host_failure("mark the host as drained"):
            self._mark.touch()
        self._admission.set_drained(True)
        await self._registry.shielded(self._empty())

    def undo(self) -> None:
        """What it has paused stays so, until a client resumes it."""
        self._mark.unlink(missing_ok=True)
        self._admission.set_drained(False)

    async def _empty(self) -> None:
        async with self._emptying:
            ids, timeouts_s = [sandbox.record.id for sandbox in self._registry], Timeouts()
            log.info("draining %d sandboxes", len(ids))
            stuck = await self._move_running(self._cluster, timeouts_s) if self._cluster else {}
            unpaused = await asyncio.gather(*(self._pause(each, timeouts_s) for each in ids if each not in stuck))
            failures = [*stuck.values(), *filter(None, unpaused)]
            if self._cluster and self._admission.drained:
                failures += await self._cluster.evacuate(timeouts_s)
        if failures:
            message = f"{len(failures)} of {len(ids)} sandboxes are not drained; {failures[0]}"
            raise HostError(message, hint="drain again")
        await self._teardown.ensure_ended()

    async def _move_running(self, cluster: Cluster, timeouts_s: Timeouts) -> dict[str, str]:
        """Returns a line for each that no node would resume."""

        async def move(sandbox_id: str) -> list[str]:
            async with self._moves:
                is_stopped = self._registry.closing or not self._admission.drained
                if cluster.has_peers and not is_stopped and time.monotonic() < deadline:
                    try:
                        with suppress(NotFoundError, MovedError):
                            return await self._move(cluster, sandbox_id, timeouts_s)
                    except AgentenvError as error:
                        log.warning("sandbox %s cannot move yet, and is left for the last: %s", sandbox_id, error)
                return []

        deadline = time.monotonic() + self._config.sandboxes.drain_moving_s * self._config.agent.timeout_scale
        ids = [record.id for record in self._registry.unpaused()]
        with self._admission.readmitting():
            moves = await asyncio.gather(*map(move, ids))
        return {sandbox_id: failures[0] for sandbox_id, failures in zip(ids, moves, strict=True) if failures}

    async def _move(self, cluster: Cluster, sandbox_id: str, timeouts_s: Timeouts) -> list[str]:
        """Most of it is uploaded while it runs, so that it is paused only for what it has changed since."""
        services = (await self._registry.get(sandbox_id)).services
        async with services.catalog.lease() as lease:
            async with self._registry.locked(sandbox_id) as sandbox:
                if sandbox.state is State.PAUSED:
                    return []
                with metrics.operation("precopy"):
                    captured = await capture(sandbox, lease, memory=True)
            await services.ownership.upload(sandbox.record.changed(snapshot_id=captured.snapshot.id))
        async with cluster.holding_requests(sandbox_id):
            await self._let_requests_finish(sandbox)
            if await self._pause(sandbox_id, timeouts_s, _MOVING) or not timeouts_s.get(sandbox_id):
                return []
            await services.ownership.upload(sandbox.record)
            return await cluster.evacuate({sandbox_id: timeouts_s.pop(sandbox_id)})

    async def _let_requests_finish(self, sandbox: Sandbox) -> None:
        deadline = time.monotonic() + self._config.sandboxes.drain_grace_s * self._config.agent.timeout_scale
        while sandbox.traffic.open_count and time.monotonic() < deadline:
            sandbox.revoke_routes()
            await asyncio.sleep(POLL_S)

    async def _pause(self, sandbox_id: str, timeouts_s: Timeouts, reason: str = "it is paused") -> str | None:
        try:
            with suppress(NotFoundError, MovedError):
                async with self._pauses, self._registry.locked(sandbox_id) as sandbox:
                    if self._admission.drained and sandbox.state is not State.PAUSED:
                        left_s = max(math.ceil(sandbox.record.end_at - time.time()), 1)
                        with metrics.operation("pause"):
                            await pause(sandbox, memory=True, reason=reason)
                        timeouts_s[sandbox_id] = left_s
                    timeouts_s.setdefault(sandbox_id, None)
                    sandbox.services.ownership.request_upload(sandbox.record)
        except AgentenvError as error:
            log.error("cannot pause sandbox %s: %s", sandbox_id, error)
            return f"{sandbox_id} runs on: {error}"
        return None
