"""A WebSocket after its handshake: bytes are copied both ways, unread.

So close codes, extensions and messages of any size pass exactly as they were sent.
"""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import ClientResponse, StreamReader, web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import StreamWriter

BUFFER_BYTES = 1 << 16
FAREWELL_S = 5
"""How long the last bytes of a side that has closed may take to reach the other."""


class _Side:
    """Takes a connection over from aiohttp, in the place of its WebSocket parser."""

    def __init__(self, protocol: BaseProtocol) -> None:
        loop = asyncio.get_running_loop()
        self.reader = StreamReader(protocol, BUFFER_BYTES, loop=loop)  # pauses the socket while it is full
        self.writer = StreamWriter(protocol, loop)

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.reader.feed_eof()


async def splice(request: web.Request, reply: ClientResponse) -> None:
    """Until either side closes. Call once the client has been sent the 101."""
    if reply.connection is None or reply.connection.protocol is None:
        return  # the guest has closed already
    client: Any = _Side(request.protocol)
    guest = _Side(reply.connection.protocol)
    request.protocol.set_parser(client)
    reply.connection.protocol.set_parser(guest, guest.reader)

    inward, outward = asyncio.create_task(_copy(client, guest)), asyncio.create_task(_copy(guest, client))
    try:
        await asyncio.wait([inward, outward], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        if request.transport is None:  # it is the client's leaving that cancels us
            await asyncio.wait([inward], timeout=FAREWELL_S)
        raise
    finally:
        inward.cancel()
        outward.cancel()


async def _copy(source: _Side, sink: _Side) -> None:
    with suppress(ConnectionError):
        async for chunk in source.reader.iter_any():
            await sink.writer.write(chunk)
