"""Calls to an agent's API, which has routes and fields that the E2B SDK lacks."""

import asyncio
import functools
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote

import httpx

from agentenv_client.errors import AgentenvError, PlatformError, RefusedError
from agentenv_client.replies import Ending

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 60
RETRY_INTERVAL_S = 2
_BUSY = (429, 503)
"""Nothing has changed, so the request may be repeated."""
_FROM_A_GATEWAY = (502, 504)

_ssl_context = functools.cache(httpx.create_ssl_context)

Query = Mapping[str, str | int | bool]


def path_of(*segments: str) -> str:
    return "".join(f"/{quote(segment, safe='')}" for segment in segments)


@dataclass(frozen=True)
class Agent:
    """It holds no connection, so any event loop may use it."""

    url: str
    api_key: str = field(repr=False)
    busy_patience_s: float = math.inf
    """How long a request is repeated while the host is full."""
    outage_patience_s: float = 0
    """The same, while there is no answer. That is only for requests which may happen twice, or have a key."""
    read_timeout_s: float | None = None
    """A create may wait for a pull or a boot."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    proxy: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def from_environment(cls) -> Self:
        url, api_key = os.environ.get("AGENTENV_URL"), os.environ.get("AGENTENV_API_KEY")
        if not (url and api_key):
            raise AgentenvError("set AGENTENV_URL and AGENTENV_API_KEY, which `agentenv env` prints on the host")
        return cls(url.rstrip("/"), api_key)

    async def call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """As `request`, and gives the reply's JSON."""
        reply = await self.request(method, path, body, **options)
        return reply.json() if reply.content else None

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        content: Callable[[], AsyncIterator[bytes]] | None = None,
        key: str | None = None,
    ) -> httpx.Response:
        """Raises RefusedError, or PlatformError if there is no answer. `content` is called for each try."""
        headers = {**self.headers, "X-API-Key": self.api_key} | ({} if key is None else {"Idempotency-Key": key})
        first_failure = None
        while True:
            failure: AgentenvError
            try:
                sent = content() if content else None
                reply = await self._send(method, path, json=body, params=query, content=sent, headers=headers)
            except (httpx.TransportError, httpx.InvalidURL) as error:
                failure = PlatformError(f"cannot reach the agent at {self.url}: {error!r}")
                failure.__cause__, patience_s, wait = error, self.outage_patience_s, ""
            else:
                if reply.is_success:
                    return reply
                failure, wait = _refusal(reply), reply.headers.get("Retry-After", "")
                patience_s = self._patience_s(reply.status_code)
            if is_first := first_failure is None:
                first_failure = time.monotonic()
            if (left_s := (first_failure or 0) + patience_s - time.monotonic()) <= 0:
                raise failure
            if is_first:
                log.warning("Waiting, since %s", failure)
            await self.sleep(min(int(wait) if wait.isdecimal() else RETRY_INTERVAL_S, left_s))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _send(self, method: str, path: str, **parts: Any) -> httpx.Response:
        async with httpx.AsyncClient(**self._client_options()) as http:
            return await http.request(method, self.url + path, **parts)

    def _client_options(self) -> dict[str, Any]:
        timeout = httpx.Timeout(self.read_timeout_s, connect=CONNECT_TIMEOUT_S)
        return {"timeout": timeout, "verify": _ssl_context(), "proxy": self.proxy}

    def _patience_s(self, status: int) -> float:
        return self.busy_patience_s if status in _BUSY else self.outage_patience_s if status in _FROM_A_GATEWAY else 0


class BlockingAgent(Agent):
    """Its coroutines block rather than wait, so they need no event loop. `methods.finish` runs them."""

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def _send(self, method: str, path: str, **parts: Any) -> httpx.Response:
        with httpx.Client(**self._client_options()) as http:
            return http.request(method, self.url + path, **parts)  # noqa: ASYNC212


def refusal_of(status: int, reply: Any) -> RefusedError:
    error = RefusedError(str(reply["message"]), status)
    error.ending = Ending.of(reply["ending"]) if reply.get("ending") else None
    return error


def _refusal(reply: httpx.Response) -> RefusedError:
    try:
        return refusal_of(reply.status_code, reply.json())
    except (ValueError, KeyError, TypeError):
        message = f"{reply.url.netloc.decode()} answered {reply.status_code}: {reply.text[:200]}"
        return RefusedError(message, reply.status_code)
