"""An image is only a disk. Its memory is a cache: the image is booted once for each platform and size of
VM, and every create after that restores the capture."""

import asyncio
import logging
import weakref
from collections.abc import Callable

from agentenv_host import metrics
from agentenv_host.plugin.errors import AgentenvError, GuestError
from agentenv_host.sandboxes.envd_client import Command
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.snapshots.catalog import Hold, Snapshot
from agentenv_host.snapshots.manifest import Size, Startup
from agentenv_host.templates.workshop import Workshop, WorkVm, login_shell

log = logging.getLogger(__name__)

READY_INTERVAL_S = 0.5


class _Attempt:
    """Those who wait for it share its failure, rather than each fail as slowly in turn."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.failure: AgentenvError | None = None


class WarmSnapshots:
    def __init__(self, launcher: Launcher, workshop: Workshop, ready_timeout_s: float) -> None:
        self._launcher = launcher
        self._workshop = workshop
        self._ready_timeout_s = ready_timeout_s
        self._attempts = weakref.WeakValueDictionary[str, _Attempt]()

    async def find(self, image: Snapshot, size: Size, hold: Hold) -> Snapshot | None:
        return await hold.cached(await self._key(image, size))

    async def of(self, image: Snapshot, size: Size, hold: Hold, say: Callable[[str], None] = log.debug) -> Snapshot:
        """However many ask at once, the image is booted once. `say` gets the output of its start command."""
        key = await self._key(image, size)
        if snapshot := await hold.cached(key):
            return snapshot
        attempt = self._attempts.setdefault(key, _Attempt())
        async with attempt.lock:
            if attempt.failure:
                raise attempt.failure
            try:
                return await hold.cached(key) or await self._make(image, size, key, hold, say)
            except AgentenvError as error:
                attempt.failure = error
                del self._attempts[key]
                raise

    async def _key(self, image: Snapshot, size: Size) -> str:
        platform = await self._launcher.boot_platform()
        return f"memory {image.id} {size.model_dump_json()} {platform.model_dump_json()}"

    async def _make(self, image: Snapshot, size: Size, key: str, hold: Hold, say: Callable[[str], None]) -> Snapshot:
        log.info("booting an image to make its snapshot for %d vCPU and %d MiB", size.cpu_count, size.memory_mib)
        startup = image.manifest.startup
        with metrics.operation("warm_up"):
            async with self._workshop.vm(image, size, hold, online=bool(startup and startup.online)) as vm:
                await vm.warm_up()
                if startup:
                    await self._start_up(vm, startup, image.manifest.defaults.user, say)
                snapshot = await vm.capture_memory()
            await hold.cache(key, snapshot, of_image=image)
        return snapshot

    async def _start_up(self, vm: WorkVm, startup: Startup, user: str, say: Callable[[str], None]) -> None:
        """The start command is left running. It may also end, as long as it does not fail."""
        start = Command(login_shell(startup.start or "true"), user)
        starting = asyncio.create_task(vm.run(start, say, name=startup.start or ""))
        try:
            async with asyncio.timeout(self._ready_timeout_s):
                await asyncio.wait([starting], timeout=READY_INTERVAL_S)
                while not (starting.done() and starting.exception()):
                    if await vm.status_of(Command(login_shell(startup.ready or "true"), user), lambda _: None) == 0:
                        break
                    await asyncio.sleep(READY_INTERVAL_S)
            if starting.done():
                starting.result()
        except TimeoutError:
            message = f"the ready command {startup.ready!r} did not succeed within {self._ready_timeout_s:g} s"
            raise GuestError(message, hint="see templates.ready_timeout_s") from None
        finally:
            starting.cancel()
