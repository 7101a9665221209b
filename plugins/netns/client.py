"""The agent's side of the network daemon: keeps it running, and calls it."""

import asyncio
import logging
import sys
from contextlib import closing

from agentenv_host.plugin.errors import AgentenvError, HostError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.supervisor import Program
from agentenv_plugins.netns.protocol import Assignment, Call, Places, Reply

log = logging.getLogger(__name__)

START_TIMEOUT_S = 30
CALL_TIMEOUT_S = 120
RESTART_DELAY_S = 1

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class NetworkDaemon:
    def __init__(self, host: Host, places: Places) -> None:
        self._host = host
        self._places = places
        self._unit = f"agentenv-netd-{host.tag}"
        self._starting = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None

    async def assign(self, slot: int, assignment: Assignment | None) -> None:
        with host_failure("reach the network daemon"):
            async with asyncio.timeout(CALL_TIMEOUT_S * self._host.timeout_scale):
                reader, writer = await self._connect()
                with closing(writer):
                    writer.write(Call(slot=slot, assignment=assignment).model_dump_json().encode() + b"\n")
                    reply = await reader.readline()
        if not self._watcher or self._watcher.done():
            self._watcher = asyncio.create_task(self._keep_running())
        if not reply.endswith(b"\n"):
            raise HostError("the network daemon died during a call", hint="try again")
        if error := Reply.model_validate_json(reply).error:
            raise HostError(error)

    async def let_go(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def end(self) -> None:
        await self._host.supervisor.end(self._unit)

    async def _keep_running(self) -> None:
        """Not every supervisor restarts a service, and no guest can resolve a name without this one."""
        try:
            while True:
                if process := await self._host.supervisor.find(self._unit):
                    await process.wait()
                    log.warning("the network daemon stopped: %r", await process.last_output())
                await asyncio.sleep(RESTART_DELAY_S)
                _, writer = await self._connect()
                writer.close()
        except (AgentenvError, OSError) as error:
            log.error("cannot restart the network daemon: %s", error)

    async def _connect(self) -> Streams:
        if streams := await self._try_connect():
            return streams
        async with self._starting:
            return await self._try_connect() or await self._start()

    async def _try_connect(self) -> Streams | None:
        try:
            return await asyncio.open_unix_connection(self._places.socket)
        except (FileNotFoundError, ConnectionRefusedError):
            return None

    async def _start(self) -> Streams:
        supervisor, process = self._host.supervisor, None
        if not await supervisor.is_wanted(self._unit):
            await supervisor.end(self._unit)
            argv = [sys.executable, "-P", "-m", f"{__package__}.netd", str(self._places.runtime)]
            process = await supervisor.run(Program(self._unit, "agentenv network daemon", argv))
        try:
            async with asyncio.timeout(START_TIMEOUT_S * self._host.timeout_scale):
                while not (streams := await self._try_connect()):  # nothing announces a listener
                    await asyncio.sleep(0.01)
        except TimeoutError:
            output = await process.last_output() if process else f"see the log of {self._unit}"
            raise HostError(f"the network daemon did not start: {output}") from None
        return streams
