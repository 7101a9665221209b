"""A provider's own service, which outlives the agent and takes calls on a unix socket."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from agentenv_host.plugin.errors import AgentenvError, HostError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.supervisor import Program

log = logging.getLogger(__name__)

KEEPING_OPEN = b" \t\n"
"""A reply that ends in this, and not in a bare newline, offers its connection for further calls."""
_MAX_IDLE = 64
_START_TIMEOUT_S = 30
_RESTART_DELAY_S = 1
_MAX_REPLY_BYTES = 1 << 30

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def _never() -> bool:
    return False


class Daemon:
    """Starts the program whenever a call finds nobody listening, and nobody else is starting one."""

    def __init__(
        self, host: Host, program: Program, socket: Path, *, is_provided: Callable[[], Awaitable[bool]] = _never
    ) -> None:
        """`is_provided` tells whether a server other than `program` is about to listen."""
        self._host = host
        self._program = program
        self._socket = socket
        self._is_provided = is_provided
        self._starting = asyncio.Lock()
        self._idle: list[_Streams] = []
        self._watcher: asyncio.Task[None] | None = None

    async def call(self, line: bytes, timeout_s: float) -> bytes:
        """One line each way. No two calls are on one connection at once."""
        reply = b""
        with host_failure(f"reach the {self._program.description}"):
            async with asyncio.timeout(timeout_s * self._host.timeout_scale):
                reader, writer = streams = self._take_idle() or await self._connect()
                try:
                    writer.write(line)
                    reply = await reader.readline()
                finally:
                    if reply.endswith(KEEPING_OPEN) and len(self._idle) < _MAX_IDLE:
                        self._idle.append(streams)
                    else:
                        writer.close()
        if not reply.endswith(b"\n"):
            raise HostError(f"the {self._program.description} died during a call", hint="try again")
        return reply

    async def ensure_running(self) -> None:
        """It sees a connection that sends nothing."""
        with host_failure(f"reach the {self._program.description}"):
            _, writer = await self._connect()
        writer.close()

    def keep_running(self) -> None:
        """Until `let_go`, restarts it when it dies, which not every supervisor does."""
        if not self._watcher or self._watcher.done():
            # In a new context, or its log lines would carry the caller's sandbox id.
            self._watcher = asyncio.create_task(self._restart_forever(), context=contextvars.Context())

    async def let_go(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        self.close()

    async def _restart_forever(self) -> None:
        supervisor, name, description = self._host.supervisor, self._program.name, self._program.description
        try:
            while True:
                if process := await supervisor.find(name):
                    await process.wait()
                    log.warning("the %s stopped: %r", description, await supervisor.last_output(name))
                await asyncio.sleep(_RESTART_DELAY_S)
                await self.ensure_running()
        except (AgentenvError, OSError) as error:
            log.error("cannot restart the %s: %s", description, error)

    def close(self) -> None:
        """Closes the idle connections."""
        while self._idle:
            self._idle.pop()[1].close()

    def _take_idle(self) -> _Streams | None:
        if self._idle and (self._idle[-1][0].at_eof() or self._idle[-1][1].is_closing()):  # the server has died
            self.close()
        return self._idle.pop() if self._idle else None

    async def _connect(self) -> _Streams:
        if streams := await self._try_connect():
            return streams
        async with self._starting:
            return await self._try_connect() or await self._start()

    async def _try_connect(self) -> _Streams | None:
        try:
            return await asyncio.open_unix_connection(self._socket, limit=_MAX_REPLY_BYTES)
        except (FileNotFoundError, ConnectionRefusedError):
            return None

    async def _start(self) -> _Streams:
        supervisor, name = self._host.supervisor, self._program.name
        # To start another while systemd restarts this one would lose its fd store.
        if not (await supervisor.is_wanted(name) or await self._is_provided()):
            await supervisor.end(name)
            await supervisor.run(self._program)
        try:
            async with asyncio.timeout(_START_TIMEOUT_S * self._host.timeout_scale):
                while not (streams := await self._try_connect()):  # nothing announces a listener
                    await asyncio.sleep(0.01)
        except TimeoutError:
            output = await supervisor.last_output(name) or "see its log"
            raise HostError(f"the {self._program.description} did not start: {output}") from None
        return streams
