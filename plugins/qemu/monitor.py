"""A client of QMP, QEMU's JSON monitor."""

import asyncio
import itertools
import json
import socket
from contextlib import suppress
from typing import Any

from agentenv_host.plugin.errors import HostError

_CLOSED = "QEMU closed its monitor"


class Monitor:
    """For one caller at a time. Events are read only while that caller waits for something."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._ids = itertools.count()
        self._events: set[str] = set()
        self._shut_down_by_guest: bool | None = None
        self._reading = asyncio.Lock()

    @classmethod
    async def open(cls, connection: socket.socket) -> "Monitor":
        monitor = cls(*await asyncio.open_unix_connection(sock=connection))
        try:
            await monitor.execute("qmp_capabilities")
        except BaseException:
            monitor.close()
            raise
        return monitor

    def close(self) -> None:
        self._writer.close()

    async def execute(self, command: str, arguments: dict[str, object] | None = None) -> Any:
        # The id distinguishes this reply from the late reply to a cancelled command.
        call = {"execute": command, "arguments": arguments or {}, "id": next(self._ids)}
        self._events.clear()
        if self._writer.is_closing():  # uvloop's write would raise a RuntimeError
            raise HostError(_CLOSED)
        self._writer.write(json.dumps(call).encode())
        while (reply := await self._receive()).get("id") != call["id"]:
            pass
        if "error" in reply:
            raise HostError(f"QEMU refused {command}: {reply['error'].get('desc')}")
        return reply["return"]

    async def wait_for(self, event: str) -> None:
        """Return once the event has happened since the last command was sent."""
        while event not in self._events:
            await self._receive()

    async def shut_down_by_guest(self) -> bool | None:
        """Call after QEMU has exited. None if it sent no SHUTDOWN event."""
        with suppress(HostError):
            while True:
                await self._receive()
        return self._shut_down_by_guest

    async def _receive(self) -> dict[str, Any]:
        try:
            async with self._reading:  # a last call may still be under way as QEMU exits
                message: dict[str, Any] = json.loads(await self._reader.readline())
        except (ConnectionError, ValueError):
            raise HostError(_CLOSED) from None
        if message.get("event") in ("RESUME", "STOP"):
            self._events.add(message["event"])
        elif message.get("event") == "MIGRATION":
            self._events.add(f"MIGRATION {message['data']['status']}")
        elif message.get("event") == "SHUTDOWN" and self._shut_down_by_guest is None:
            self._shut_down_by_guest = message["data"]["guest"]
        return message
