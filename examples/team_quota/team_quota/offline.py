"""A network provider whose namespaces hold the guest's tap and no other link, so nothing can leave them."""

import asyncio
import shutil
import socket
import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from agentenv_host.plugin import linux, network
from agentenv_host.plugin.errors import HostError, InvalidError, host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.provider import Check

_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_TUN = Path("/dev/net/tun")


class OfflineNetworking(network.Networking):
    name = "offline"
    rank = -1  # so that installing it does not change what `auto` picks

    def __init__(self, host: Host) -> None:
        self._folder = host.runtime / "offline"

    def checks(self) -> Sequence[Check]:
        return [
            Check(f"tap devices ({_TUN})", _TUN.exists(), "modprobe tun"),
            Check("the ip command", shutil.which("ip") is not None, "apt install iproute2"),
        ]

    async def start(self) -> None:
        self._folder.mkdir(exist_ok=True)

    async def attach(self, slot: int, uid: int) -> Path:
        with host_failure("make the sandbox's network"):
            await asyncio.to_thread(_build, self._namespace(slot), uid)
        return self._namespace(slot)

    async def set_policy(self, slot: int, policy: network.EgressPolicy) -> None:
        if policy.allow or (policy.internet_access and "0.0.0.0/0" not in policy.deny):
            hint = "send allow_internet_access=False, and no allow_out"
            raise InvalidError("this host's sandboxes have no way out", hint=hint)

    def open_socket(self, slot: int) -> socket.socket:
        with _coming_back(), self._namespace(slot).open("rb") as namespace:
            linux.setns(namespace.fileno(), linux.CLONE_NEWNET)
            connection = socket.socket()
        # A stopped VM never acknowledges a close, and the socket would keep the namespace for minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return connection

    async def release(self, slot: int) -> None:
        await asyncio.to_thread(linux.unmount, self._namespace(slot))
        self._namespace(slot).unlink(missing_ok=True)

    def _namespace(self, slot: int) -> Path:
        return self._folder / str(slot)


def _build(namespace: Path, uid: int) -> None:
    commands = f"""
        tuntap add {network.TAP} mode tap user {uid}
        link set {network.TAP} addrgenmode none
        link set {network.TAP} address {network.GATEWAY_MAC} up
        address add {network.GATEWAY_ADDRESS}/{network.PREFIX_LENGTH} dev {network.TAP}
        neighbour add {network.GUEST_ADDRESS} lladdr {network.GUEST_MAC} dev {network.TAP}
    """
    namespace.touch()
    with _coming_back():
        linux.unshare(linux.CLONE_NEWNET)
        linux.mount(_OWN_NAMESPACE, namespace, flags=linux.MS_BIND)
        # A router with no route answers "unreachable", so the guest's programs fail rather than wait.
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        done = subprocess.run(["ip", "-batch", "-"], input=commands, capture_output=True, text=True)
    if done.returncode:
        raise HostError(f"cannot make the sandbox's tap: {done.stderr.strip()}")


@contextmanager
def _coming_back() -> Iterator[None]:
    """Returns this thread to the namespace that it is in now."""
    with open(_OWN_NAMESPACE, "rb") as own:
        try:
            yield
        finally:
            linux.setns(own.fileno(), linux.CLONE_NEWNET)
