"""For sockets that are used without a transport. Unlike the loop's `sock_recv`, a cancelled wait loses nothing."""

import asyncio
import socket
import struct
from collections.abc import Callable


def reset_on_close(connection: socket.socket, resets: bool = True) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


async def until_readable(endpoint: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _until(endpoint.fileno(), loop.add_reader, loop.remove_reader)


async def until_writable(endpoint: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _until(endpoint.fileno(), loop.add_writer, loop.remove_writer)


async def _until(fd: int, watch: Callable[[int, Callable[[], None]], None], unwatch: Callable[[int], bool]) -> None:
    watch(fd, (ready := asyncio.Event()).set)
    try:
        await ready.wait()
    finally:
        unwatch(fd)
