"""pyroute2, for threads that move between namespaces."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from pyroute2 import AsyncIPRoute, NetlinkError

NUD_PERMANENT = 0x80


def configure(steps: Callable[[AsyncIPRoute], Awaitable[object]]) -> None:
    """Blocks, and acts on the calling thread's namespace. Raises OSError."""

    async def session() -> None:
        async with AsyncIPRoute(groups=0) as netlink:
            await steps(netlink)

    try:
        asyncio.run(session())
    except NetlinkError as error:
        raise OSError(*error.args[:2]) from error


def disable_ipv6(link: str) -> None:
    switch = Path("/proc/sys/net/ipv6/conf", link, "disable_ipv6")
    if switch.exists():  # a kernel may have no IPv6
        switch.write_text("1")
