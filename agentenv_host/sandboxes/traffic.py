"""Which VM, or which other node, a sandbox's traffic goes to."""

import base64
import hashlib
import hmac
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from urllib.parse import parse_qsl

from agentenv_host import metrics
from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.proxy import Ingress, Peer, Route, Router
from agentenv_host.sandboxes.lifecycle import REACHABLE, State
from agentenv_host.sandboxes.registry import Registry

MIN_AUTO_RESUME_S = 300


class SandboxRouter(Router):
    def __init__(self, registry: Registry, cluster: Cluster | None) -> None:
        self._registry = registry
        self._cluster = cluster

    def signer(self, method: str, path: str) -> str | None:
        return signer_among(((each.record.id, each.record.access_token) for each in self._registry), method, path)

    async def peer_for(self, sandbox_id: str | None, method: str, path: str, proof: str) -> Peer | None:
        return await self._cluster.peer_for(sandbox_id, method, path, proof) if self._cluster else None

    async def ingress(self, sandbox_id: str) -> Ingress:
        return (await self._registry.get(sandbox_id)).record.ingress

    def route(self, sandbox_id: str) -> AbstractAsyncContextManager[Route]:
        return _Visit(self._registry, sandbox_id)


class _Visit:
    """Every request for a guest makes one, and a generator would cost several times as much."""

    def __init__(self, registry: Registry, sandbox_id: str) -> None:
        self._registry = registry
        self._sandbox_id = sandbox_id

    async def __aenter__(self) -> Route:
        sandbox = await self._registry.get(self._sandbox_id)
        self._traffic = sandbox.traffic
        self._traffic.count(+1)
        if sandbox.state in REACHABLE and sandbox.instance:
            return sandbox.instance.route
        try:
            return await self._registry.detach(self._route_in_turn())
        except BaseException:
            self._traffic.count(-1)
            raise

    async def __aexit__(self, *_: object) -> None:
        self._traffic.count(-1)

    async def _route_in_turn(self) -> Route:
        async with self._registry.turn(self._sandbox_id) as sandbox:
            if sandbox.state is State.HIBERNATED:
                with metrics.operation("wake"):
                    await sandbox.wake()
            record = sandbox.record
            if record.paused and record.paused_with_memory and record.policy.auto_resume:
                with metrics.operation("resume"):
                    await sandbox.resume(max(record.policy.timeout_s, MIN_AUTO_RESUME_S), record.size, boot=False)
            if not sandbox.instance:
                raise NotFoundError(f"sandbox {record.id} was not found: it is paused")
            return sandbox.instance.route


def signer_among(access_tokens: Iterable[tuple[str, str]], method: str, path: str) -> str | None:
    """The sandbox whose token gives the URL's signature. Its envd checks that again, and its expiry."""

    def encoded(text: str) -> bytes:
        return text.encode(errors="surrogateescape")

    query = dict(parse_qsl(path.partition("?")[2], keep_blank_values=True, errors="surrogateescape"))
    operation = "read" if method in ("GET", "HEAD") else "write"
    start = hashlib.sha256(encoded(f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"))
    expiry = encoded(f":{query['signature_expiration']}") if "signature_expiration" in query else b""
    given = encoded(query.get("signature", ""))
    for sandbox_id, token in access_tokens:
        digest = start.copy()
        digest.update(token.encode() + expiry)
        if hmac.compare_digest(b"v1_" + base64.b64encode(digest.digest()).rstrip(b"="), given):
            return sandbox_id
    return None
