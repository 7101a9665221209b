"""The gateway daemon. The network provider hands it each diverted connection, labelled with its sandbox's id.

It keeps nothing that is not in its files. While it is down, those connections are reset.
"""

import asyncio
import logging
import os
import resource
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvloop
from systemd import daemon

from agentenv_host.plugin import linux
from agentenv_host.plugin.daemons import KEEPING_OPEN
from agentenv_host.plugin.network import Diverted
from agentenv_host.plugin.privileges import Capability, keep_capabilities
from agentenv_host.plugin.sockets import until_readable
from agentenv_plugins.gateway import connection
from agentenv_plugins.gateway.protocol import Places, Profile, Setup
from agentenv_plugins.gateway.requests import RefusalError
from agentenv_plugins.gateway.servers import Client, Operator
from agentenv_plugins.gateway.streams import BROKEN

log = logging.getLogger(__name__)

BACKLOG = 4096
MAX_MESSAGE_BYTES = 1 << 15


@dataclass
class _Sandbox:
    client: Client
    connections: dict[asyncio.Task[None], str | None] = field(default_factory=dict)
    """Each with the service that it is to, if any."""


class Gateway:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._setup_text = b""
        self._sandboxes: dict[str, _Sandbox] = {}
        self._load_setup()

    async def serve_agent(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                error = ""
                try:
                    await self.refresh(line.strip().decode())
                except (OSError, ValueError) as failure:
                    error = f"cannot read its files: {type(failure).__name__}"
                writer.write(error.encode() + KEEPING_OPEN)

    async def serve_provider(self, link: socket.socket) -> None:
        with link:
            while True:
                await until_readable(link)
                message, fds, flags, _ = socket.recv_fds(link, MAX_MESSAGE_BYTES, 2)
                if not message:
                    return
                sockets = [socket.socket(fileno=fd) for fd in fds]
                try:
                    if flags & socket.MSG_CTRUNC:
                        raise OSError("the gateway is out of descriptors")
                    if self.take(Diverted.model_validate_json(message), sockets):
                        continue
                except (OSError, ValueError) as error:
                    log.error("cannot take a connection: %s", error)
                _close(sockets)

    def take(self, diverted: Diverted, sockets: Sequence[socket.socket]) -> bool:
        """Returns whether it has, and so will close the sockets."""
        service = diverted.names[0] if len(sockets) == 1 else None
        sandbox = self._sandboxes.get(diverted.label) or self._load(diverted.label)
        if not sandbox or len(sandbox.connections) >= self._operator.setup.max_connections:
            return False
        if service and not self._offers(sandbox, service):
            return False
        task = asyncio.create_task(_serve(sandbox.client, diverted, *sockets))
        sandbox.connections[task] = service
        task.add_done_callback(lambda _: _close(sockets))
        task.add_done_callback(sandbox.connections.pop)
        return True

    async def refresh(self, sandbox_id: str) -> None:
        """Returns once the connections that the files no longer allow have been reset."""
        ending = self._load_setup()
        if sandbox := self._sandboxes.get(sandbox_id):
            proxy, remains = sandbox.client.profile.proxy, self._load(sandbox_id)
            for task, service in sandbox.connections.items():
                holds = self._offers(sandbox, service) if service else sandbox.client.profile.proxy == proxy
                if not (remains and holds):
                    ending.append(task)
        else:
            self._load(sandbox_id)
        for task in ending:
            task.cancel()
        if ending:
            await asyncio.wait(ending)

    def _load_setup(self) -> list[asyncio.Task[None]]:
        """Returns the connections to services that have gone."""
        if (text := self._places.setup.read_bytes()) == self._setup_text:
            return []
        self._operator, self._setup_text = Operator(Setup.model_validate_json(text)), text
        gone = []
        for sandbox in self._sandboxes.values():
            sandbox.client.operator = self._operator
            gone += [task for task, name in sandbox.connections.items() if name and not self._offers(sandbox, name)]
        return gone

    def _load(self, sandbox_id: str) -> _Sandbox | None:
        try:
            profile = Profile.model_validate_json((self._places.profiles / sandbox_id).read_bytes())
        except FileNotFoundError:
            self._sandboxes.pop(sandbox_id, None)
            return None
        sandbox = self._sandboxes.setdefault(sandbox_id, _Sandbox(Client(sandbox_id, profile, self._operator)))
        sandbox.client.profile = profile
        return sandbox

    def _offers(self, sandbox: _Sandbox, service: str) -> bool:
        profile, offered = sandbox.client.profile, self._operator.setup.services.get(service)
        return bool(service in profile.services and offered and offered.serves(profile.team))


async def _serve(
    client: Client, diverted: Diverted, guest: socket.socket, outward: socket.socket | None = None
) -> None:
    try:
        await connection.serve(client, diverted, guest, outward)
    except* (*BROKEN, RefusalError):
        pass  # the guest learns of it by the reset, and could fill a log with such failures
    except* Exception:
        log.exception("a connection of sandbox %s failed", client.sandbox_id)


def _close(sockets: Sequence[socket.socket]) -> None:
    for each in sockets:
        each.close()


async def _run(places: Places) -> None:
    gateway = Gateway(places)
    places.receiver.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as receiver:
        receiver.bind(str(places.receiver))
        receiver.listen(BACKLOG)
        calls = await asyncio.start_unix_server(gateway.serve_agent, str(places.socket), backlog=BACKLOG)
        daemon.notify("READY=1")
        async with calls, asyncio.TaskGroup() as links:
            while True:
                await until_readable(receiver)
                links.create_task(gateway.serve_provider(receiver.accept()[0]))


def _report_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """ssl would log each server name from a guest that is not ASCII."""
    if failure.exc_type is not UnicodeDecodeError:
        sys.__unraisablehook__(failure)


def main() -> None:
    sys.unraisablehook = _report_unraisable
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    places = Places(Path(sys.argv[1]))
    with places.host_namespace.open("rb") as namespace:
        linux.setns(namespace.fileno(), linux.CLONE_NEWNET)
    keep_capabilities(Capability.DAC_READ_SEARCH)  # for modules that load late, from a checkout of another user's
    os.umask(0o077)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the key
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_run(places))


if __name__ == "__main__":
    main()
