"""The agent's side of the network daemon: keeps it running, and calls it."""

import functools
import sys

from agentenv_host.plugin.daemons import Daemon
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.supervisor import Program
from agentenv_plugins.netns.protocol import VERSION, Assignment, Call, Places, Reply

CALL_TIMEOUT_S = 120
_NO_SLOT = -1


class NetworkDaemon:
    def __init__(self, host: Host, places: Places) -> None:
        self._supervisor = host.supervisor
        self._unit = f"agentenv-netd-{host.tag}"
        argv = [sys.executable, "-P", "-m", f"{__package__}.netd", str(places.runtime)]
        self._daemon = Daemon(host, Program(self._unit, "agentenv network daemon", argv), places.socket)
        self._version = 0

    async def assign(self, slot: int, assignment: Assignment | None) -> None:
        await self._call(_line(Call(slot=slot, assignment=assignment)))

    async def wipe(self, slot: int) -> bool:
        """An older daemon removes the slot's assignment, and so says no."""
        return (await self._call(_wiping(slot))).wiped

    async def require_current(self) -> None:
        """An older one would ignore a diversion, and record no connection."""
        if self._version < VERSION:
            await self.assign(_NO_SLOT, None)
        if self._version < VERSION:
            raise HostError("the network daemon is of an older release", hint=f"restart {self._unit}")

    async def _call(self, call: bytes) -> Reply:
        reply = Reply.model_validate_json(await self._daemon.call(call, CALL_TIMEOUT_S))
        self._daemon.keep_running()  # guests have no DNS without it
        self._version = reply.version
        if reply.error:
            raise HostError(reply.error)
        return reply

    async def stop_watching(self) -> None:
        await self._daemon.let_go()

    async def end(self) -> None:
        await self._supervisor.end(self._unit)


@functools.cache
def _wiping(slot: int) -> bytes:
    return _line(Call(slot=slot, assignment=None, wipe=True))


def _line(call: Call) -> bytes:
    return call.model_dump_json().encode() + b"\n"
