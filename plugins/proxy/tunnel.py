"""A WebSocket after its handshake: bytes are copied both ways, unread.

So close codes, extensions and messages of any size pass exactly as they were sent.
"""

import asyncio
from contextlib import suppress

from agentenv_plugins.proxy.message import Message, WireError
from agentenv_plugins.proxy.wire import Client, Link, Wire

FAREWELL_S = 5
"""How long the last bytes of a client that has closed may take to reach the far end."""


async def splice(client: Client, request: Message, link: Link, reply: Message) -> None:
    """Until either side closes. Call once the client has been sent the 101."""
    inward = asyncio.create_task(_copy(client, request, link))
    try:
        await _copy(link, reply, client)
    except asyncio.CancelledError:
        if client.failure:  # it is the client's leaving that cancels us
            with suppress(TimeoutError):
                async with asyncio.timeout(FAREWELL_S):
                    await inward
                    _finish_sending(link.transport)
                    await _copy(link, reply, client)
        raise
    finally:
        inward.cancel()


async def _copy(source: Wire, message: Message, sink: Wire) -> None:
    with suppress(WireError):  # the other side can tell from the frames whether it ended in order
        await source.copy(message, sink)


def _finish_sending(transport: asyncio.Transport) -> None:
    """Closing a connection to a guest resets it, and so would drop what is still on its way."""
    if not transport.is_closing() and transport.can_write_eof():
        transport.write_eof()
    else:
        transport.close()
