"""Which VM a sandbox's traffic goes to."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from agentenv_host import metrics
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.proxy import Ingress, Route, Router
from agentenv_host.sandboxes.lifecycle import REACHABLE, State
from agentenv_host.sandboxes.registry import Registry

MIN_AUTO_RESUME_S = 300


class SandboxRouter(Router):
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def ingress(self, sandbox_id: str) -> Ingress:
        return (await self._registry.get(sandbox_id)).record.ingress

    def access_tokens(self) -> Iterator[tuple[str, str]]:
        return ((sandbox.record.id, sandbox.record.access_token) for sandbox in self._registry)

    @asynccontextmanager
    async def route(self, sandbox_id: str) -> AsyncIterator[Route]:
        sandbox = await self._registry.get(sandbox_id)
        with sandbox.traffic.request():
            if sandbox.state in REACHABLE and sandbox.instance:
                yield sandbox.instance.route
            else:
                yield await self._registry.detach(self._route_in_turn(sandbox_id))

    async def _route_in_turn(self, sandbox_id: str) -> Route:
        async with self._registry.turn(sandbox_id) as sandbox:
            if sandbox.state is State.HIBERNATED:
                with metrics.operation("wake"):
                    await sandbox.wake()
            record = sandbox.record
            if record.paused and record.paused_with_memory and record.policy.auto_resume:
                with metrics.operation("resume"):
                    await sandbox.resume(max(record.policy.timeout_s, MIN_AUTO_RESUME_S), record.size, boot=False)
            if not sandbox.instance:
                raise NotFoundError(f"sandbox {sandbox_id} was not found: it is paused")
            return sandbox.instance.route
