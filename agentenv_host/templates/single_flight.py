"""Makes a cached snapshot once, however many ask for it at the same time."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.snapshots import Lease, Snapshot


@dataclass
class _Attempt:
    """Those who wait for it share its failure, rather than each fail as slowly in turn."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    failure: AgentenvError | None = None


class SingleFlight:
    def __init__(self) -> None:
        self._attempts = weakref.WeakValueDictionary[str, _Attempt]()

    async def cached(
        self, key: str, make: Callable[[], Awaitable[Snapshot]], lease: Lease, *, of_image: Snapshot | None = None
    ) -> Snapshot:
        if snapshot := await lease.cached(key):
            return snapshot
        attempt = self._attempts.setdefault(key, _Attempt())
        async with attempt.lock:
            if attempt.failure:
                raise attempt.failure
            try:
                if not (snapshot := await lease.cached(key)):
                    await lease.cache(key, snapshot := await make(), of_image=of_image)
            except AgentenvError as error:
                attempt.failure = error
                del self._attempts[key]
                raise
        return snapshot
