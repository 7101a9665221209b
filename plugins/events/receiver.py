"""The HTTP client of one webhook. It shares no connection, thread or cookie with any other."""

import asyncio
import errno
import os
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.events.destinations import Range, is_allowed
from agentenv_plugins.events.payload import signature
from agentenv_plugins.events.webhook import Webhook

TIMEOUT_S = 10
_REPLY_BYTES_READ = 1 << 16
_UNAVAILABLE = frozenset({429, 502, 503, 504})
_CLOSED = "leads to the host or to a private address"


@dataclass(frozen=True)
class Failure:
    reason: str
    """In our own words, without the URL or anything of the reply but its status."""
    is_outage: bool = True
    """Any other event would probably have failed too."""


class _Resolver(AbstractResolver):
    """A name server that never answers must not use up the event loop's few threads."""

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[ResolveResult]:
        found = await in_own_thread(lambda: socket.getaddrinfo(host, port, family, socket.SOCK_STREAM))
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(hostname=host, host=str(address[0]), port=port, family=its_family, proto=proto, flags=flags)
            for its_family, _, proto, _, address in found
        ]

    async def close(self) -> None:
        pass


async def check_destination(url: str, allowed: Sequence[Range], timeout_scale: float) -> None:
    """For a prompt refusal. The name may lead elsewhere later, so each connection is checked too."""
    try:
        async with asyncio.timeout(TIMEOUT_S * timeout_scale):
            found = await _Resolver().resolve(URL(url).raw_host or "")
    except (OSError, UnicodeError):
        raise InvalidError("the host of the webhook's URL does not resolve") from None
    if not all(is_allowed(each["host"], allowed) for each in found):
        raise InvalidError(f"the webhook's URL {_CLOSED}", hint="the operator can add it to events.allowed_ranges")


class Receiver:
    def __init__(self, webhook: Webhook, allowed: Sequence[Range], timeout_scale: float) -> None:
        self._webhook = webhook
        self._allowed = allowed
        self._timeout_s = TIMEOUT_S * timeout_scale
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_Resolver(), socket_factory=self._socket_for),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=self._timeout_s),
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def post(self, body: bytes) -> Failure | None:
        headers = {
            "Content-Type": "application/json",
            "e2b-webhook-id": self._webhook.id,
            "e2b-delivery-id": str(uuid.uuid4()),
            "e2b-signature-version": "v1",
            "e2b-signature": signature(self._webhook.secret, body),
        }
        try:
            async with self._session.post(
                self._webhook.url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                with suppress(aiohttp.ClientError, TimeoutError):  # only so that its connection can be used again
                    await reply.content.read(_REPLY_BYTES_READ)
        except TimeoutError:
            return Failure(f"it did not answer within {self._timeout_s:g} s")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return Failure(_reason_for(error))
        if 200 <= reply.status < 300:
            return None
        return Failure(f"it answered {reply.status}", is_outage=reply.status in _UNAVAILABLE)

    def _socket_for(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """Every connection is made on one of these, to the address that is given here."""
        family, kind, proto, _, address = target
        if not is_allowed(address[0], self._allowed):
            raise OSError(errno.EACCES, _CLOSED)
        return socket.socket(family, kind, proto)


def _reason_for(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorDNSError():
            return "its name does not resolve"
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case OSError() if _CLOSED in str(error):
            return f"its URL {_CLOSED}"
        case OSError(errno=int(number)):
            return f"the connection failed: {os.strerror(number)}"
    return f"the request failed: {type(error).__name__}"
