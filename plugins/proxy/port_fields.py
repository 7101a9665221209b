"""The fields `httpsPorts` and `exposeLocalhostPorts` of a create's `network`."""

from typing import Annotated

from pydantic import AfterValidator, Field

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import WorkloadError
from agentenv_host.plugin.network_extension import Fields, NetworkExtension, Run
from agentenv_host.plugin.operations import Body
from agentenv_plugins.proxy.ports import EXTENSION, ports_in

MAX_HTTPS_PORTS = 128

# No call has the first release's envd close a relay. But it closes one whose socket fails, as every later envd does.
_CLOSE_RELAYS = f"""
import ctypes, os, socket
PIDFD_GETFD, envd, libc = 438, os.pidfd_open(1), ctypes.CDLL(None, use_errno=True)
for entry in os.scandir("/proc/1/fd"):
    try:
        if not os.readlink(entry).startswith("socket:"):
            continue
    except FileNotFoundError:
        continue
    if (copy := libc.syscall(PIDFD_GETFD, envd, int(entry.name), 0)) < 0:
        assert not os.path.lexists(entry), os.strerror(ctypes.get_errno())
        continue
    with socket.socket(fileno=copy) as end:
        is_listening = end.family == socket.AF_INET and end.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if is_listening and end.getsockname()[1] != {envd.PORT}:
            end.shutdown(socket.SHUT_RD)
"""


def _not_envds(port: int) -> int:
    if port == envd.PORT:
        raise ValueError(f"{envd.PORT} is envd's port, which does not speak TLS")
    return port


_Port = Annotated[int, Field(ge=1, le=65535), AfterValidator(_not_envds)]


class PortsBody(Body):
    https_ports: list[_Port] = Field(default=[], max_length=MAX_HTTPS_PORTS)
    expose_localhost_ports: bool | None = None


class PortFields(NetworkExtension):
    name = EXTENSION
    body = PortsBody
    fixed = True

    async def prepare_guest(self, sandbox_id: str, stored: Fields, run: Run) -> None:
        """Its memory may be that of a sandbox whose loopback was exposed, and still hold envd's relays to it."""
        if not ports_in(stored).expose_localhost:
            command = envd.Command(("/.agentenv/bin/python", "-c", _CLOSE_RELAYS), "root", "/")
            if status := await run(command):
                hint = 'send "memory": false to boot from its disk'
                raise WorkloadError(f"the guest did not close the relays to its loopback: status {status}", hint=hint)
