"""The agent's side of the network daemon: keeps it running, and calls it."""

import asyncio
import contextvars
import functools
import logging
import sys

from agentenv_host.plugin.daemons import Daemon
from agentenv_host.plugin.errors import AgentenvError, HostError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.supervisor import Program
from agentenv_plugins.netns.protocol import Assignment, Call, Places, Reply

log = logging.getLogger(__name__)

CALL_TIMEOUT_S = 120
RESTART_DELAY_S = 1


class NetworkDaemon:
    def __init__(self, host: Host, places: Places) -> None:
        self._supervisor = host.supervisor
        self._unit = f"agentenv-netd-{host.tag}"
        argv = [sys.executable, "-P", "-m", f"{__package__}.netd", str(places.runtime)]
        self._daemon = Daemon(host, Program(self._unit, "agentenv network daemon", argv), places.socket)
        self._watcher: asyncio.Task[None] | None = None

    async def assign(self, slot: int, assignment: Assignment | None) -> None:
        await self._call(_line(Call(slot=slot, assignment=assignment)))

    async def wipe(self, slot: int) -> bool:
        """An older daemon removes the slot's assignment, and so says no."""
        return (await self._call(_wiping(slot))).wiped

    async def _call(self, call: bytes) -> Reply:
        line = await self._daemon.call(call, CALL_TIMEOUT_S)
        if not self._watcher or self._watcher.done():
            # In a new context, or its log lines would carry this sandbox's id.
            self._watcher = asyncio.create_task(self._keep_running(), context=contextvars.Context())
        if (reply := Reply.model_validate_json(line)).error:
            raise HostError(reply.error)
        return reply

    async def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        self._daemon.close()

    async def end(self) -> None:
        await self._supervisor.end(self._unit)

    async def _keep_running(self) -> None:
        """Restarts the daemon when it dies. Not every supervisor does, and guests have no DNS without it."""
        try:
            while True:
                if process := await self._supervisor.find(self._unit):
                    await process.wait()
                    log.warning("the network daemon stopped: %r", await self._supervisor.last_output(self._unit))
                await asyncio.sleep(RESTART_DELAY_S)
                await self._daemon.ensure_running()
        except (AgentenvError, OSError) as error:
            log.error("cannot restart the network daemon: %s", error)


@functools.cache
def _wiping(slot: int) -> bytes:
    return _line(Call(slot=slot, assignment=None, wipe=True))


def _line(call: Call) -> bytes:
    return call.model_dump_json().encode() + b"\n"
