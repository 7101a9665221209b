"""A worker's leases. A lease lets it send requests to one sandbox's VM without asking the agent each time.

The agent counts a lease as an open request, so it never finds a sandbox idle while a worker could begin one.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from agentenv_host.plugin.proxy import Ingress
from agentenv_plugins.proxy.pools import Dial
from agentenv_plugins.proxy.ports import Ports

LINGER_S = 0.25
"""A lease without a request is released within this time."""


@dataclass(frozen=True)
class RemoteRoute:
    """A worker's view of one of the agent's routes."""

    number: int
    dial: Dial
    ended: asyncio.Future[str]


@dataclass(eq=False, slots=True)
class Lease:
    number: int
    sandbox_id: str
    route: RemoteRoute
    ingress: Ingress
    ports: Ports
    requests: int = 1
    timer: asyncio.TimerHandle | None = None


class Leases:
    def __init__(self, release: Callable[[int], None]) -> None:
        self.held: dict[int, Lease] = {}
        self._usable: dict[str, Lease] = {}
        self._release = release

    def add(self, lease: Lease) -> None:
        """It is in use by the request that asked for it."""
        self.held[lease.number] = lease
        if earlier := self._usable.get(lease.sandbox_id):
            self.revoke(earlier)
        self._usable[lease.sandbox_id] = lease

    def use(self, sandbox_id: str) -> Lease | None:
        """Call `finish` when the request has ended."""
        if lease := self._usable.get(sandbox_id):
            lease.requests += 1
        return lease

    def finish(self, lease: Lease) -> None:
        lease.requests -= 1
        if lease.requests or lease.number not in self.held:
            return
        if self._usable.get(lease.sandbox_id) is not lease:
            self.revoke(lease)
        elif not lease.timer:
            lease.timer = asyncio.get_running_loop().call_later(LINGER_S, self._expire, lease)

    def revoke(self, lease: Lease) -> None:
        """It is released when its last request ends."""
        if self._usable.get(lease.sandbox_id) is lease:
            del self._usable[lease.sandbox_id]
        if lease.timer:
            lease.timer.cancel()
        if not lease.requests:
            del self.held[lease.number]
            self._release(lease.number)

    def revoke_all(self) -> None:
        for lease in list(self._usable.values()):
            self.revoke(lease)

    def release_all(self, route: RemoteRoute) -> None:
        """Its VM has stopped. A request may last as long as its client does not read, but no longer counts."""
        for lease in [lease for lease in self.held.values() if lease.route is route]:
            lease.requests = 0
            self.revoke(lease)

    def _expire(self, lease: Lease) -> None:
        lease.timer = None
        if not lease.requests:
            self.revoke(lease)
