"""The leases under which keys expire.

etcd gives every lease its whole time again when it elects a leader, so a long one might never run out. Each therefore
has a key that names its deadline, and any node revokes it after that.
"""

import time

from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.etcd import Etcd, Range

PERIOD_S = 600


class SharedLeases:
    def __init__(self, client: Etcd, folder: str) -> None:
        self._client = client
        self._folder = folder
        self._current: dict[int, tuple[float, int]] = {}

    def forget(self) -> None:
        self._current.clear()

    async def lease_for(self, kept_s: int) -> int:
        """Keys that are written within some minutes share a lease, so that each costs one write."""
        usable_until, lease = self._current.get(kept_s, (0, 0))
        if (now := time.monotonic()) >= usable_until:
            lease, deadline = await self._client.grant(kept_s + PERIOD_S), time.time() + kept_s + PERIOD_S
            await self._client.commit([], [etcd.put(f"{self._key_at(deadline)}-{lease}", "", lease)])
            self._current[kept_s] = now + PERIOD_S, lease
        return lease

    async def revoke_overdue(self) -> float:
        """It allows one more period, for clocks that differ. Returns when to do this again."""
        async for item in self._client.scan(Range(self._folder, self._key_at(time.time() - PERIOD_S))):
            await self._client.revoke(int(item.key.rpartition("-")[2]))
        return PERIOD_S

    def _key_at(self, deadline: float) -> str:
        return f"{self._folder}{int(deadline):012}"
