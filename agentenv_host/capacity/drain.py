"""Emptying the host. It stays drained across restarts of the agent, until that is undone or the host restarts."""

import asyncio
import logging
from contextlib import suppress

from agentenv_host import metrics
from agentenv_host.capacity.admission import Admission
from agentenv_host.plugin.errors import AgentenvError, HostError, NotFoundError, host_failure
from agentenv_host.plugin.runtime import RUNTIME_ROOT
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.sandboxes.registry import Registry

log = logging.getLogger(__name__)

PARALLEL_PAUSES = 4


class Drain:
    def __init__(self, tag: str, registry: Registry, admission: Admission) -> None:
        self._mark = RUNTIME_ROOT / f"{tag}.drained"  # the home's own folder there goes when its last VM does
        self._registry = registry
        self._admission = admission
        self._pauses = asyncio.Semaphore(PARALLEL_PAUSES)
        admission.set_drained(self._mark.exists())

    async def begin(self) -> None:
        """Returns once all are paused. One that cannot be paused runs on, and does not hold up the rest."""
        with host_failure("mark the host as drained"):
            self._mark.touch()
        self._admission.set_drained(True)
        ids = [sandbox.record.id for sandbox in self._registry if sandbox.state is not State.PAUSED]
        log.info("draining: %d sandboxes to pause", len(ids))
        outcomes = await asyncio.gather(*(self._registry.detach(self._pause(each)) for each in ids))
        if failures := [failure for failure in outcomes if failure]:
            raise HostError(f"{len(failures)} of {len(ids)} sandboxes run on; {failures[0]}", hint="drain again")

    def undo(self) -> None:
        """What it has paused stays so, until a client resumes it."""
        self._mark.unlink(missing_ok=True)
        self._admission.set_drained(False)

    async def _pause(self, sandbox_id: str) -> str | None:
        try:
            with suppress(NotFoundError):
                async with self._pauses, self._registry.turn(sandbox_id) as sandbox:
                    if self._admission.drained and sandbox.state is not State.PAUSED:
                        with metrics.operation("pause"):
                            await sandbox.pause(memory=True)
        except AgentenvError as error:
            log.error("cannot pause sandbox %s: %s", sandbox_id, error)
            return f"{sandbox_id}: {error}"
        return None
