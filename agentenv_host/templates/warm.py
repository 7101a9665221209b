"""Captures of booted templates. A template is only a disk, and its memory is a cache.

It is booted once for each platform and size of VM, and every create after that restores the capture.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable

from agentenv_host.plugin.builder import Builder
from agentenv_host.plugin.errors import AgentenvError
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.state import metrics
from agentenv_host.templates.build_vm import BuildVms
from agentenv_host.vm.launcher import Launcher

log = logging.getLogger(__name__)


class _Attempt:
    """Those who wait for it share its failure, rather than each fail as slowly in turn."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.failure: AgentenvError | None = None


class WarmSnapshots:
    def __init__(self, launcher: Launcher, vms: BuildVms, builder: Builder) -> None:
        self._launcher = launcher
        self._vms = vms
        self._builder = builder
        self._attempts = weakref.WeakValueDictionary[str, _Attempt]()

    async def find(self, image: Snapshot, size: Size, lease: Lease) -> Snapshot | None:
        return await lease.cached(await self._key(image, size))

    async def of(self, image: Snapshot, size: Size, lease: Lease, say: Callable[[str], None] = log.debug) -> Snapshot:
        """However many ask at once, the image is booted once. `say` gets the output of its start command."""
        key = await self._key(image, size)
        if snapshot := await lease.cached(key):
            return snapshot
        attempt = self._attempts.setdefault(key, _Attempt())
        async with attempt.lock:
            if attempt.failure:
                raise attempt.failure
            try:
                return await lease.cached(key) or await self._make(image, size, key, lease, say)
            except AgentenvError as error:
                attempt.failure = error
                del self._attempts[key]
                raise

    async def _key(self, image: Snapshot, size: Size) -> str:
        platform = await self._launcher.boot_platform()
        return f"memory {image.id} {size.model_dump_json()} {platform.model_dump_json()}"

    async def _make(self, image: Snapshot, size: Size, key: str, lease: Lease, say: Callable[[str], None]) -> Snapshot:
        log.info("booting an image to make its snapshot for %d vCPU and %d MiB", size.cpu_count, size.memory_mib)
        startup = image.manifest.startup
        with metrics.operation("warm_up"):
            async with self._vms.vm(image, size, lease, online=bool(startup and startup.online)) as vm:
                await vm.warm_up()
                if startup:
                    await self._builder.start_up(vm, startup, image.manifest.defaults.user, say)
                snapshot = await vm.capture_memory()
            await lease.cache(key, snapshot, of_image=image)
        return snapshot
