"""Network namespaces of a test's own, so that no packet and no rule touches the machine's network."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv_host.plugin import linux

_OWN = Path("/proc/thread-self/ns/net")


class Namespace:
    """It lasts for as long as it is open, or has a socket in it."""

    def __init__(self, path: Path = _OWN) -> None:
        self._file = path.open("rb", buffering=0)

    @classmethod
    def create(cls) -> "Namespace":
        """One with nothing but its loopback."""
        with _coming_back():
            linux.unshare(linux.CLONE_NEWNET)
            namespace = cls()
        namespace.ip("link set lo up")
        return namespace

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread, and so the threads and processes that it starts."""
        with _coming_back():
            linux.setns(self._file.fileno(), linux.CLONE_NEWNET)
            yield

    def ip(self, *commands: str, peer: "Namespace | None" = None) -> str:
        """Run commands of iproute2, in which {peer} stands for that namespace."""
        fds = [peer._file.fileno()] if peer else []
        script = "".join(f"{command}\n" for command in commands).format(peer=f"/proc/self/fd/{next(iter(fds), 0)}")
        with self.entered():
            return subprocess.check_output(["ip", "-oneline", "-batch", "-"], input=script, text=True, pass_fds=fds)

    def socket(self) -> socket.socket:
        with self.entered():
            return socket.socket()


@contextmanager
def _coming_back() -> Iterator[None]:
    with _OWN.open("rb", buffering=0) as own:
        try:
            yield
        finally:
            linux.setns(own.fileno(), linux.CLONE_NEWNET)
