"""The agent's side of the block server: starts it when nobody else has, and calls it."""

import asyncio
import sys
from contextlib import closing
from typing import Any

from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.supervisor import Program
from agentenv_plugins.ublk_overlaybd import protocol

START_TIMEOUT_S = 30
CALL_TIMEOUT_S = 600  # a flush waits for the host's disk
INSTALLED_UNIT = "agentenv-blockd"


class BlockServer:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._socket = protocol.Places.of(host.home, host.runtime).socket
        self._own_unit = f"{INSTALLED_UNIT}-{host.tag}"
        self._starting = asyncio.Lock()

    async def call(self, method: str, **arguments: object) -> Any:
        with host_failure("reach the block server"):
            async with asyncio.timeout(CALL_TIMEOUT_S * self._host.timeout_scale):
                reader, writer = await self._connect()
                with closing(writer):
                    writer.write(protocol.encode_call(method, arguments))
                    reply = await reader.read()
        if not reply.endswith(b"\n"):
            raise HostError(f"the block server died during a call to {method}", hint="try again")
        return protocol.decode_reply(reply)

    async def stop_if_unused(self) -> None:
        """Only a server that an agent started. An installed one is systemd's to stop."""
        process = await self._host.supervisor.find(self._own_unit)
        if process and await self.call("close_if_unused"):
            await process.wait()
            await self._host.supervisor.end(self._own_unit)

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if streams := await self._try_connect():
            return streams
        async with self._starting:
            return await self._try_connect() or await self._start()

    async def _try_connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        try:
            return await asyncio.open_unix_connection(self._socket)
        except (FileNotFoundError, ConnectionRefusedError):
            return None

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        host = self._host
        process = None
        if not await self._is_restarting():
            await host.supervisor.end(self._own_unit)
            argv = [sys.executable, "-P", "-m", f"{__package__}.blockd", "--home", str(host.home)]
            argv += ["--timeout-scale", str(host.timeout_scale)]
            process = await host.supervisor.run(Program(self._own_unit, "agentenv block server", argv))
        try:
            async with asyncio.timeout(START_TIMEOUT_S * host.timeout_scale):
                while not (streams := await self._try_connect()):  # nothing announces a listener
                    await asyncio.sleep(0.01)
        except TimeoutError:
            output = await process.last_output() if process else f"see journalctl -u '{INSTALLED_UNIT}*'"
            raise HostError(f"the block server did not start: {output}") from None
        return streams

    async def _is_restarting(self) -> bool:
        """Whether systemd is bringing back a server that died. Starting another would lose its fd store."""
        return await self._host.supervisor.is_wanted(self._own_unit) or (
            self._socket.exists() and await self._host.supervisor.is_wanted(INSTALLED_UNIT)
        )
