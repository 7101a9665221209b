"""Everything that envd changes about the machine as a whole."""

import fcntl
import logging
import os
import socket
import struct
import time
from typing import Protocol

from .hosts import name_host
from .worker import Worker

MAX_ENTROPY_BYTES = 512

# From <linux/random.h>.
RNDADDENTROPY = 0x40085203
RNDRESEEDCRNG = 0x5207

log = logging.getLogger(__name__)


class Machine(Protocol):
    def set_clock(self, unix_ns: int) -> None: ...
    def reseed(self, entropy: bytes) -> None: ...
    def set_host_name(self, name: str) -> None: ...
    async def sync(self) -> None: ...


class GuestMachine:
    """The VM of which envd is PID 1."""

    def __init__(self) -> None:
        # Held open, so that a restore does not depend on what the workload has done to /dev.
        self._random = os.open("/dev/urandom", os.O_WRONLY)

    def set_clock(self, unix_ns: int) -> None:
        time.clock_settime_ns(time.CLOCK_REALTIME, unix_ns)

    def reseed(self, entropy: bytes) -> None:
        fcntl.ioctl(self._random, RNDADDENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
        # New entropy alone would reach the generator only at its next scheduled reseed.
        fcntl.ioctl(self._random, RNDRESEEDCRNG)

    def set_host_name(self, name: str) -> None:
        socket.sethostname(name)
        try:
            name_host("/etc/hosts", name)
        except OSError as error:
            log.warning("the host name %s will not resolve: cannot update /etc/hosts: %s", name, error)

    async def sync(self) -> None:
        with Worker() as worker:
            await worker.run(os.sync)


class BorrowedMachine:
    """A machine on which envd is an ordinary process, and which is therefore not envd's to change."""

    def set_clock(self, unix_ns: int) -> None:
        pass

    def reseed(self, entropy: bytes) -> None:
        pass

    def set_host_name(self, name: str) -> None:
        pass

    async def sync(self) -> None:
        pass
