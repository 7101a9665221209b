"""A SOCKS5 client's handshake: RFC 1928, with the login of RFC 1929."""

from ipaddress import IPv4Address

from anyio.abc import ByteStream

from agentenv_plugins.gateway.streams import receive_exactly

_VERSION, _LOGIN_VERSION, _CONNECT = 5, 1, 1
_NO_LOGIN, _LOGIN = 0, 2
_IPV4, _NAME, _IPV6 = 1, 3, 4
_ADDRESS_BYTES = {_IPV4: 4, _IPV6: 16}


def _counted(text: str) -> bytes:
    return bytes([len(encoded := text.encode())]) + encoded


async def connect(proxy: ByteStream, to: IPv4Address | str, port: int, login: tuple[str, str] | None) -> None:
    """Afterwards the stream leads there."""
    methods = [_NO_LOGIN, _LOGIN] if login else [_NO_LOGIN]
    await proxy.send(bytes([_VERSION, len(methods), *methods]))
    version, method = await receive_exactly(proxy, 2)
    if version != _VERSION or method not in methods:
        raise ConnectionError("the egress proxy wants a login, or does not speak SOCKS5")
    if login and method == _LOGIN:
        await proxy.send(bytes([_LOGIN_VERSION]) + b"".join(map(_counted, login)))
        if (await receive_exactly(proxy, 2))[1]:
            raise ConnectionError("the egress proxy refused the login")

    destination = bytes([_NAME]) + _counted(to) if isinstance(to, str) else bytes([_IPV4]) + to.packed
    await proxy.send(bytes([_VERSION, _CONNECT, 0]) + destination + port.to_bytes(2))
    _, status, _, kind = await receive_exactly(proxy, 4)
    if status:
        raise ConnectionError(f"the egress proxy refused the connection, with status {status}")
    await receive_exactly(proxy, (_ADDRESS_BYTES.get(kind) or (await receive_exactly(proxy, 1))[0]) + 2)
