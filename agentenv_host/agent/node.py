"""This host as an operator sees it: what it holds, draining it, and freeing its disk."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agentenv_host.plugin.builder import Builder
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.sandboxes.drain import Drain
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.snapshots.gc import GarbageCollector
from agentenv_host.snapshots.sizes import Sizes
from agentenv_host.state.config import Config
from agentenv_host.vm import host_usage
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.network_extensions import NetworkExtensions
from agentenv_host.vm.pool import Pool


@dataclass(frozen=True)
class Node:
    id: str
    config: Config
    registry: Registry
    admission: Admission
    pool: Pool
    sizes: Sizes
    network_extensions: NetworkExtensions
    _storage: BlockStorage
    _drain: Drain
    _catalog: Catalog
    _collector: GarbageCollector
    _builder: Builder
    _collect_versions: Callable[[], Awaitable[object]]

    async def drain(self) -> None:
        await self._drain.begin()
        await self.pool.empty()

    def undrain(self) -> None:
        self._drain.undo()

    async def written_bytes(self) -> dict[str, int]:
        """By sandbox, the space that its writes since its last capture take, where the storage provider knows that."""
        by_slot, running = await self._storage.written_bytes(), self.registry.with_vms()
        return {sandbox.record.id: by_slot[vm.slot.number] for sandbox, vm in running if vm.slot.number in by_slot}

    async def disk_usage(self) -> dict[str, int]:
        """In bytes: the home's layers by their owners, then `other` and `free`."""
        home, owned = self.config.agent.home, await self._catalog.bytes_by_owner()
        owned["sandboxes"] += sum((await self.written_bytes()).values())
        used, host = await asyncio.to_thread(lambda: (host_usage.folder_bytes(home), host_usage.read_host(home)))
        return owned | {"other": max(used - sum(owned.values()), 0), "free": host.disk_free}

    async def collect_garbage(self, *, emptying_cache: bool) -> int:
        """Returns the bytes freed."""
        before = await asyncio.to_thread(host_usage.folder_bytes, self.config.agent.home)
        await self.pool.empty()
        await self._builder.delete_unused()
        await self._collect_versions()
        await self._collector.collect(emptying_cache=emptying_cache)
        return max(before - await asyncio.to_thread(host_usage.folder_bytes, self.config.agent.home), 0)
