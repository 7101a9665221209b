"""A running VM: the agent's connections to its VMM and its envd."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from agentenv_host.plugin.errors import GuestError, HostError, host_failure
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.proxy import Route
from agentenv_host.plugin.supervisor import Process
from agentenv_host.plugin.vmm import Jail, Machine, Vm, Vmm
from agentenv_host.vm import guest_time, host_usage
from agentenv_host.vm.capacity import Claim
from agentenv_host.vm.envd_client import EnvdClient
from agentenv_host.vm.slots import Slot, VmResources

ResultT = TypeVar("ResultT")

VMM_TIMEOUT_S = 60
EXIT_S = 10


async def attach_and_thaw(provider: Vmm, jail: Jail, machine: Machine, *, deflating: bool = False) -> Vm:
    async with AsyncExitStack() as undo:
        undo.push_async_callback((vm := await provider.attach(jail, machine)).disconnect)
        await vm.thaw()
        if deflating:
            await vm.resize_balloon(0)
        undo.pop_all()
    return vm


@dataclass(eq=False)
class RunningVm:
    slot: Slot
    size: Size
    claim: Claim
    process: Process
    vmm: Vm
    route: Route
    envd: EnvdClient
    timeout_scale: float
    resources: VmResources | None = None
    """For its slot to be used again. Not known of a VM that was adopted."""
    capture_lost: bool = False
    """The VMM has given up changed pages that no snapshot holds."""
    is_patched: bool = False
    """It maps the base of the snapshot that it started from. Not known of a VM that was adopted."""
    uppers: dict[str, str] = field(default_factory=dict)
    """The first upper layer of each of its spec's `kept_paths`."""
    cpu_s: float = 0
    """Its VMM's, as last measured."""
    _inflated: bool = False
    _vmm_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def while_alive(self, work: Coroutine[Any, Any, ResultT]) -> ResultT:
        """A guest that stops closes no connection, so a call to it would wait out its timeout."""
        if self.route.ended.done():
            work.close()
            raise GuestError("the VM stopped")
        working, ended = asyncio.ensure_future(work), asyncio.ensure_future(self.process.wait())
        try:
            outcomes: list[asyncio.Future[Any]] = [working, ended]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise GuestError("the VM stopped")
            return working.result()
        finally:
            working.cancel()
            ended.cancel()

    async def call(self, path: str, body: object) -> tuple[int, bytes]:
        """So that it is the `Envd` of the plugin API."""
        return await self.while_alive(self.envd.call(path, body))

    def expect_workload(self) -> None:
        """From now on its guest is blamed if it has had the time to answer, and does not."""
        self.envd.wait_until_given = partial(
            guest_time.wait_until_given, self.process.pid, self.timeout_scale, self._vmm_lock.locked
        )

    def measure_cpu(self) -> None:
        if not self.process.has_ended:  # or its id may be another's
            self.cpu_s = max(self.cpu_s, host_usage.cpu_seconds(self.process.pid))

    def peak_memory_bytes(self) -> int:
        return max(self.claim.peak, 0 if self.process.has_ended else host_usage.private_bytes(self.process.pid))

    async def is_ending(self) -> bool:
        """For after a failed capture. A VMM stops answering some time before its process has ended."""
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_S * self.timeout_scale), self._vmm_lock:
                try:
                    await self.vmm.thaw()
                except (HostError, OSError):
                    await self.process.wait()
        return self.process.has_ended

    async def disconnect(self) -> None:
        """Close the agent's connections, and leave the VM as it is."""
        try:
            await self.envd.close()
        finally:
            await self.vmm.disconnect()

    async def resize_balloon(self, size_bytes: int) -> None:
        async with self._vmm_lock:
            await self._resize_balloon(size_bytes)

    @asynccontextmanager
    async def deflated(self) -> AsyncIterator[None]:
        """For a capture: nobody would know to deflate the balloons of its clones."""
        async with self._vmm_lock:
            if self._inflated:
                await self._resize_balloon(0)
            yield

    async def _resize_balloon(self, size_bytes: int) -> None:
        self._inflated = True  # until the VMM has said otherwise
        with host_failure("resize the VM's balloon"):
            async with asyncio.timeout(VMM_TIMEOUT_S * self.timeout_scale):
                await self.while_alive(self.vmm.resize_balloon(size_bytes))
        self._inflated = size_bytes > 0
