"""Takes the place of the agent's EnvdClient, and answers for the guest without HTTP."""

import asyncio
from contextlib import asynccontextmanager

from agentenv_host.plugin.density import GuestMemory
from agentenv_host.plugin.errors import GuestError
from agentenv_host.vm.envd_client import CALL_TIMEOUT_S, Activity, Usage
from tests.orchestration.in_memory.blocks import PAGES
from tests.orchestration.in_memory.guest import FIRST_KERNEL

MIB = 1 << 20


class InMemoryEnvd:
    def __init__(self, host, open_socket):
        self._host = host
        self._open_socket = open_socket
        host.handles.add(self)

    async def close(self):
        """As with close(2), it is closed even if the call fails."""
        self._host.handles.discard(self)
        async with self._host.calls.making("envd.close", GuestError):
            pass

    async def greet(self, identity, disks=None):
        async with self._answering("greet") as guest:
            guest.greet(identity, disks)

    async def is_healthy(self):
        try:
            await self._answer("is_healthy")
        except GuestError:
            return False
        return True

    async def activity(self):
        async with self._answering("activity") as guest:
            return Activity(commands=int(guest.is_busy), connections=0, computing=guest.is_busy)

    async def memory(self):
        async with self._answering("memory") as guest:
            return GuestMemory(128 * MIB, 64 * MIB, 96 * MIB, 0, 32 * MIB, 32 * MIB, guest.balloon_bytes)

    async def usage(self):
        async with self._answering("usage"):
            return Usage(
                cpuCount=1, cpuUsedPct=0, memUsed=MIB, memTotal=128 * MIB, memCache=0, diskUsed=0, diskTotal=MIB
            )

    async def wait_until_booted(self):
        await self._answer("wait_until_booted")

    async def prepare(self, drives, defaults):
        async with self._answering("prepare") as guest:
            self._host.require(guest.kernel == FIRST_KERNEL, "only the first release's guest has /prepare")
            guest.mount_drives(dict(enumerate(drives, 1)))

    async def run(self, identity, command, on_output):
        """A script that is a number writes that to the last page. Any other does nothing."""
        async with self._answering("run") as guest:
            if (script := command.argv[-1]).isdigit():
                guest.write(PAGES - 1, int(script))
            return 0

    async def warm_up(self, identity):
        await self._answer("warm_up")

    async def sync(self):
        await self._answer("sync")

    async def drop_cache(self, size_bytes):
        await self._answer("drop_cache")

    async def _answer(self, call):
        async with self._answering(call):
            pass

    @asynccontextmanager
    async def _answering(self, call):
        async with self._host.calls.making(f"envd.{call}", GuestError):
            yield await self._running_guest()

    async def _running_guest(self):
        """A call may overlap a capture, and waits for its end. A guest that has stopped lets the call time out."""
        for _ in range(CALL_TIMEOUT_S * 10):
            if self not in self._host.handles:
                raise GuestError("the connection to the guest is closed")
            vmm = self._open_socket()
            if vmm and vmm.guest and not vmm.guest.is_frozen:
                return vmm.guest
            await asyncio.sleep(0.1)
        self._host.require(not vmm, "a frozen guest is asked to answer")
        raise GuestError("the guest did not answer")
