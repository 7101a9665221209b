"""Finds the name that a TLS client asks for, and leaves its bytes to be read again. OpenSSL does the parsing."""

import asyncio
import re
import ssl
from contextlib import suppress
from weakref import WeakKeyDictionary

from anyio import EndOfStream

from agentenv_plugins.gateway.streams import SocketStream

MAX_HELLO_BYTES = 1 << 16
_HANDSHAKE = b"\x16"
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_asked_for = WeakKeyDictionary[object, str | None]()


def _note_and_stop(connection: object, name: str | None, context: object) -> int:
    _asked_for[connection] = name
    return ssl.ALERT_DESCRIPTION_USER_CANCELLED


_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_CONTEXT.sni_callback = _note_and_stop


async def server_name(client: SocketStream, timeout_s: float) -> str | None:
    """In lower case. None if it names none, or speaks something else, or waits for the server to speak."""
    seen, incoming = b"", ssl.MemoryBIO()
    parser = _CONTEXT.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with suppress(TimeoutError, EndOfStream, ssl.SSLError):
        async with asyncio.timeout(timeout_s):
            while len(seen) < MAX_HELLO_BYTES and seen[:1] in _HANDSHAKE:
                seen += (data := await client.receive())
                incoming.write(data)
                with suppress(ssl.SSLWantReadError):
                    parser.do_handshake()
    client.unread = seen
    name = (_asked_for.get(parser) or "").lower().removesuffix(".")
    return name if _NAME.fullmatch(name) else None
