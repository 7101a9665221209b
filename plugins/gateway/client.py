"""The agent's side of the gateway daemon: its files, its start and its end."""

import asyncio
import shutil
import sys

from agentenv_host.plugin import linux
from agentenv_host.plugin.daemons import Daemon
from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.files import write_whole
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.supervisor import Program
from agentenv_plugins.gateway.protocol import Places, Profile, Setup

CALL_TIMEOUT_S = 60


class GatewayDaemon:
    """Its files are on a tmpfs, so writing them does not block."""

    def __init__(self, host: Host, places: Places) -> None:
        self._places = places
        self._supervisor = host.supervisor
        self._unit = f"agentenv-gateway-{host.tag}"
        argv = [sys.executable, "-P", "-m", f"{__package__}.gatewayd", str(places.folder)]
        self._daemon = Daemon(host, Program(self._unit, "agentenv gateway", argv), places.socket)

    def sandbox_ids(self) -> list[str]:
        return [path.name for path in self._places.profiles.glob("[!.]*")]

    def set_up(self, setup: Setup) -> None:
        """The daemon reads it at its next call."""
        with host_failure("set up the gateway"):
            self._places.profiles.mkdir(parents=True, exist_ok=True)
            write_whole(self._places.setup, setup.model_dump_json(), durable=False)
            linux.unmount(pin := self._places.host_namespace)
            pin.touch()
            linux.mount("/proc/thread-self/ns/net", pin, flags=linux.MS_BIND)

    async def set_profile(self, sandbox_id: str, profile: Profile | None) -> None:
        """On return it holds for open connections too."""
        with host_failure("tell the gateway of the sandbox"):
            if profile:
                text = profile.model_dump_json(exclude_defaults=True)
                write_whole(self._places.profiles / sandbox_id, text, durable=False)
            else:
                (self._places.profiles / sandbox_id).unlink(missing_ok=True)
        await self.refresh(sandbox_id)

    async def refresh(self, sandbox_id: str) -> None:
        error = (await self._daemon.call(f"{sandbox_id}\n".encode(), CALL_TIMEOUT_S)).strip().decode()
        self._daemon.keep_running()
        if error:
            raise HostError(f"the gateway {error}", hint=f"if it is of an older release, restart {self._unit}")

    async def stop(self) -> None:
        """It is left running for any sandbox that needs it."""
        await self._daemon.let_go()
        if self._places.folder.exists() and not self.sandbox_ids():
            await self._supervisor.end(self._unit)
            linux.unmount(self._places.host_namespace)
            await asyncio.to_thread(shutil.rmtree, self._places.folder)
