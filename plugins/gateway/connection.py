"""Serves one diverted connection: as a named service's, under a rule, or byte for byte."""

import asyncio
import socket
from contextlib import suppress
from functools import partial

from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from agentenv_host.plugin.network import Diverted
from agentenv_host.plugin.sockets import reset_on_close
from agentenv_plugins.gateway import client_hello, dialling
from agentenv_plugins.gateway.protocol import HTTPS_PORT, PROXY_PASSWORD
from agentenv_plugins.gateway.relay import Relay
from agentenv_plugins.gateway.servers import Client, NamedService, RuledSite
from agentenv_plugins.gateway.streams import BROKEN, SocketStream, pipe

HANDSHAKE_TIMEOUT_S = 10
CLOSE_TIMEOUT_S = 5


async def serve(client: Client, diverted: Diverted, connection: socket.socket, outward: socket.socket | None) -> None:
    """The caller closes both sockets. Unless this has returned, that resets them."""
    guest, scale = SocketStream(connection), client.operator.setup.timeout_scale
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if outward:
        await _serve_outward(client, diverted, guest, outward)
        reset_on_close(outward, False)
    else:
        await Relay(guest, NamedService(client, diverted.names[0])).run()
    # To close with some of a request unread would reset the connection, and the reset could overtake the reply.
    with suppress(*BROKEN):
        await guest.send_eof()
        async with asyncio.timeout(CLOSE_TIMEOUT_S * scale):
            while True:
                await guest.receive()
    await guest.aclose()


async def _serve_outward(client: Client, diverted: Diverted, guest: SocketStream, outward: socket.socket) -> None:
    scale, name = client.operator.setup.timeout_scale, None
    if diverted.port == HTTPS_PORT and (client.profile.rules or len(diverted.names) > 1):
        name = await client_hello.server_name(guest, HANDSHAKE_TIMEOUT_S * scale)
    dial = partial(_dial, client, diverted, outward, name)
    if name and client.profile.rule_for(name) is not None:
        context = client.operator.authority.server_context(name)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S * scale):
            inside = await TLSStream.wrap(guest, server_side=True, ssl_context=context, standard_compatible=False)
        await Relay(inside, RuledSite(client, name, dial)).run()
        with suppress(*BROKEN):
            async with asyncio.timeout(CLOSE_TIMEOUT_S * scale):
                await inside.unwrap()
    else:
        async with dialling.reaching(str(diverted.address), scale):
            upstream = await dial()
        await pipe(guest, upstream)


async def _dial(client: Client, diverted: Diverted, outward: socket.socket, name: str | None) -> ByteStream:
    if not (proxy := client.profile.proxy):
        return await dialling.directly(outward, diverted.address, diverted.port)
    # Never by a name that only the guest vouches for, or it could have the proxy connect anywhere.
    to = name if name and name in diverted.names else diverted.names[0] if diverted.names else diverted.address
    password = client.operator.keys.unseal(proxy.sealed_password, PROXY_PASSWORD) if proxy.sealed_password else ""
    return await dialling.through(outward, proxy, password, to, diverted.port)
