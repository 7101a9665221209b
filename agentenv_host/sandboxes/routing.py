"""Routes a request for a guest: to its VM, which may have to be woken, or to another node."""

import asyncio
from contextlib import AbstractAsyncContextManager

from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.network_extension import Fields
from agentenv_host.plugin.proxy import Ingress, Peer, Route, Router
from agentenv_host.sandboxes.lifecycle import REACHABLE, State
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.restore import resume, wake
from agentenv_host.sandboxes.signatures import SignatureSearch
from agentenv_host.state import metrics

MIN_AUTO_RESUME_S = 300


class SandboxRouter(Router):
    def __init__(self, registry: Registry, cluster: Cluster | None) -> None:
        self._registry = registry
        self._cluster = cluster
        self._signatures = SignatureSearch()

    def signer(self, method: str, path: str) -> str | None:
        return self._signatures.find(
            ((each.record.id, each.record.access_token) for each in self._registry), method, path
        )

    async def peer_for(self, sandbox_id: str | None, method: str, path: str, proof: str) -> Peer | None:
        return await self._cluster.peer_for(sandbox_id, method, path, proof) if self._cluster else None

    async def ingress(self, sandbox_id: str) -> Ingress:
        return (await self._registry.get(sandbox_id)).record.ingress

    def network_fields(self, sandbox_id: str, extension: str) -> Fields:
        return sandbox.record.network.get(extension, {}) if (sandbox := self._registry.find(sandbox_id)) else {}

    def route(self, sandbox_id: str) -> AbstractAsyncContextManager[Route]:
        return _Request(self._registry, sandbox_id)

    def next_transition(self, sandbox_id: str) -> asyncio.Future[None] | None:
        if not ((sandbox := self._registry.find(sandbox_id)) and sandbox.state in REACHABLE):
            return None
        sandbox.next_transition = sandbox.next_transition or asyncio.Future()
        return sandbox.next_transition


class _Request:
    """Every request for a guest makes one, and a generator would cost several times as much."""

    def __init__(self, registry: Registry, sandbox_id: str) -> None:
        self._registry = registry
        self._sandbox_id = sandbox_id

    async def __aenter__(self) -> Route:
        sandbox = await self._registry.get(self._sandbox_id)
        self._traffic = sandbox.traffic
        self._traffic.count(+1)
        if sandbox.state in REACHABLE and sandbox.vm and not sandbox.retry_end:
            return sandbox.vm.route
        try:
            return await self._registry.shielded(self._route_under_lock())
        except BaseException:
            self._traffic.count(-1)
            raise

    async def __aexit__(self, *_: object) -> None:
        self._traffic.count(-1)

    async def _route_under_lock(self) -> Route:
        async with self._registry.locked(self._sandbox_id) as sandbox:
            if sandbox.state is State.HIBERNATED:
                with metrics.operation("wake"):
                    await wake(sandbox)
            record = sandbox.record
            if record.paused and record.paused_with_memory and record.policy.auto_resume:
                with metrics.operation("resume"):
                    await resume(sandbox, max(record.policy.timeout_s, MIN_AUTO_RESUME_S), record.size, boot=False)
            if not sandbox.vm:
                raise NotFoundError(f"sandbox {record.id} was not found: it is paused")
            return sandbox.vm.route
