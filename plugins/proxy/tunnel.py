"""A WebSocket tunnel: after the handshake, bytes are copied both ways without parsing.

So close codes, extensions and messages of any size pass exactly as they were sent.
"""

import asyncio
from contextlib import suppress

from agentenv_plugins.proxy.connection import Client, Connection, Upstream
from agentenv_plugins.proxy.message import Message, StreamError

CLOSE_TIMEOUT_S = 5
"""How long the last bytes from a client that has closed may take to reach the upstream."""


async def run(client: Client, request: Message, upstream: Upstream, reply: Message) -> None:
    """Until either side closes. Call once the client has been sent the 101."""
    inward = asyncio.create_task(_copy(client, request, upstream))
    try:
        await _copy(upstream, reply, client)
    except asyncio.CancelledError:
        if client.failure:  # we were cancelled because the client disconnected
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT_S):
                    await inward
                    _finish_sending(upstream.transport)
                    await _copy(upstream, reply, client)
        raise
    finally:
        inward.cancel()


async def _copy(source: Connection, message: Message, sink: Connection) -> None:
    with suppress(StreamError):  # the other side can tell from the frames whether the close was clean
        await source.copy(message, sink)


def _finish_sending(transport: asyncio.Transport) -> None:
    """Half-closes if it can. A full close of a guest connection is a reset, which would drop data in flight."""
    if not transport.is_closing() and transport.can_write_eof():
        transport.write_eof()
    else:
        transport.close()
