"""Detects whether the guest is busy, by its CPU use and its open TCP connections."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

SAMPLE_S = 0.5
IDLE_SHARE = 0.02
"""A fraction of one CPU. An idle server uses less."""
_OPEN_STATES = (b"01", b"02")  # established, connecting


async def is_computing(commands_cpu_s: Callable[[], float | None]) -> bool:
    if (before_s := commands_cpu_s()) is None:
        return False
    started = time.monotonic()
    await asyncio.sleep(SAMPLE_S)
    return (after_s := commands_cpu_s()) is not None and after_s - before_s > IDLE_SHARE * (time.monotonic() - started)


def outside_connections(host_address: str) -> int:
    """Counts TCP connections to peers other than the host and this guest."""
    host = bytes(map(int, host_address.split(".")))[::-1].hex().upper().encode()
    count = 0
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table, "rb") as file:
            for _, *ends, state in (line.split()[:4] for line in file):
                # Either table ends an IPv4 address with its first byte.
                own, peer = (end.partition(b":")[0] for end in ends)
                count += state in _OPEN_STATES and peer != own and not peer.endswith((host, b"7F"))
    return count
