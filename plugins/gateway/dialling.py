"""Opens the gateway's own connections: to a service from the host, and to anything else from the guest's namespace."""

import asyncio
import functools
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from ipaddress import IPv4Address

from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from agentenv_host.plugin.errors import AgentenvError
from agentenv_plugins.gateway import socks
from agentenv_plugins.gateway.protocol import Proxy
from agentenv_plugins.gateway.requests import RefusalError
from agentenv_plugins.gateway.streams import BROKEN, SocketStream

CONNECT_TIMEOUT_S = 30


@functools.lru_cache(64)
def client_context(authorities: str | None, *, with_the_systems: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if with_the_systems:
        context.load_default_certs()
    if authorities:
        context.load_verify_locations(cadata=authorities)
    return context


async def with_tls(stream: ByteStream, name: str, context: ssl.SSLContext) -> ByteStream:
    return await TLSStream.wrap(stream, hostname=name, ssl_context=context, standard_compatible=False)


@asynccontextmanager
async def reaching(what: str, timeout_scale: float) -> AsyncIterator[None]:
    """Words a failure to connect for the guest, without the addresses that are the operator's."""
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S * timeout_scale):
            yield
    except TimeoutError:
        raise RefusalError(504, f"cannot reach {what}: timed out") from None
    except ssl.SSLCertVerificationError as error:
        raise RefusalError(502, f"cannot trust the certificate of {what}: {error.verify_message}") from None
    except (*BROKEN, AgentenvError) as error:
        reason = type(error).__name__ if getattr(error, "errno", None) or not str(error) else error
        raise RefusalError(502, f"cannot reach {what}: {reason}") from None


async def _connect(endpoint: socket.socket, address: tuple[object, ...]) -> SocketStream:
    stream = SocketStream(endpoint)
    endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await asyncio.get_running_loop().sock_connect(endpoint, address)
    return stream


async def from_the_host(host: str, port: int, sockets: ExitStack) -> SocketStream:
    *others, last = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, address in others:
        try:
            return await _connect(sockets.enter_context(socket.socket(family)), address)
        except OSError:  # as when a server at localhost listens on IPv4 alone
            continue
    return await _connect(sockets.enter_context(socket.socket(last[0])), last[-1])


async def directly(outward: socket.socket, address: IPv4Address, port: int) -> ByteStream:
    return await _connect(outward, (str(address), port))


async def through(outward: socket.socket, proxy: Proxy, password: str, to: IPv4Address | str, port: int) -> ByteStream:
    """Whatever the proxy's name resolves to by now, `outward` reaches neither the host nor a closed range."""
    found = await asyncio.get_running_loop().getaddrinfo(proxy.host, proxy.port, family=socket.AF_INET)
    stream: ByteStream = await _connect(outward, found[0][-1])
    if proxy.tls:
        context = client_context(proxy.authorities, with_the_systems=not proxy.authorities)
        stream = await with_tls(stream, proxy.server_name or proxy.host, context)
    await socks.connect(stream, to, port, (proxy.username, password) if proxy.username else None)
    return stream
