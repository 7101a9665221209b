"""Draining the host. It stays drained across restarts of the agent, until that is undone or the host restarts."""

import asyncio
import logging
import math
import time
from contextlib import suppress

from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.errors import AgentenvError, HostError, MovedError, NotFoundError, host_failure
from agentenv_host.plugin.runtime import RUNTIME_ROOT
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.state import metrics
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.teardown import Teardown

log = logging.getLogger(__name__)

PARALLEL_PAUSES = 4


class Drain:
    def __init__(
        self, tag: str, registry: Registry, admission: Admission, teardown: Teardown, cluster: Cluster | None
    ) -> None:
        self._teardown = teardown
        self._cluster = cluster
        self._mark = RUNTIME_ROOT / f"{tag}.drained"  # the home's own folder there goes when its last VM does
        self._registry = registry
        self._admission = admission
        self._pauses = asyncio.Semaphore(PARALLEL_PAUSES)
        admission.set_drained(self._mark.exists())

    async def begin(self) -> None:
        """Returns once all are paused and, in a cluster, moved. One that fails does not hold up the rest."""
        with host_failure("mark the host as drained"):
            self._mark.touch()
        self._admission.set_drained(True)
        await self._registry.shielded(self._empty())

    async def _empty(self) -> None:
        ids = [sandbox.record.id for sandbox in self._registry]
        timeouts_s: dict[str, int | None] = {}
        log.info("draining %d sandboxes", len(ids))
        failures = list(filter(None, await asyncio.gather(*(self._pause(each, timeouts_s) for each in ids))))
        if self._cluster and self._admission.drained:
            failures += await self._cluster.evacuate(timeouts_s)
        if failures:
            message = f"{len(failures)} of {len(ids)} sandboxes are not drained; {failures[0]}"
            raise HostError(message, hint="drain again")
        await self._teardown.ensure_ended()

    def undo(self) -> None:
        """What it has paused stays so, until a client resumes it."""
        self._mark.unlink(missing_ok=True)
        self._admission.set_drained(False)

    async def _pause(self, sandbox_id: str, timeouts_s: dict[str, int | None]) -> str | None:
        """Notes how much longer it was to run."""
        try:
            with suppress(NotFoundError, MovedError):
                async with self._pauses, self._registry.locked(sandbox_id) as sandbox:
                    left_s = None
                    if self._admission.drained and sandbox.state is not State.PAUSED:
                        left_s = max(math.ceil(sandbox.record.end_at - time.time()), 1)
                        with metrics.operation("pause"):
                            await sandbox.pause(memory=True)
                    timeouts_s[sandbox_id] = left_s
        except AgentenvError as error:
            log.error("cannot pause sandbox %s: %s", sandbox_id, error)
            return f"{sandbox_id} runs on: {error}"
        return None
