"""HTTP to etcd's members: one is used until it fails, and a call is then sent again to the next."""

import asyncio
import json
import random
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp

from agentenv_host.plugin.errors import UnavailableError
from agentenv_plugins.cluster.keepalive import keepalive_connector
from agentenv_plugins.cluster.settings import ClusterSettings

RETRY_S = 0.05

Json = dict[str, Any]


class MemberError(UnavailableError):
    """Another member may do better, or this one once there is a leader."""


class EtcdMembers:
    def __init__(self, settings: ClusterSettings, timeout_scale: float) -> None:
        self._settings = settings
        self._urls = random.sample(settings.etcd, len(settings.etcd))  # so that the nodes spread over them
        timeout_s, factor = settings.timeout_s * timeout_scale, min(len(self._urls), 2)
        self._attempt_s, self._patience_s = timeout_s / factor, timeout_s * factor
        self._token: str | None = None
        self._logging_in = asyncio.Lock()
        self._streams: set[aiohttp.ClientResponse] = set()
        self._session = aiohttp.ClientSession(
            connector=keepalive_connector(settings.tls(for_etcd=True), timeout_s),
            timeout=aiohttp.ClientTimeout(),
            # A member that has lost its leader then refuses calls and ends our watches, rather than be silent.
            headers={"Grpc-Metadata-Hasleader": "true"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, method: str, request: Json) -> Json:
        """The request must be safe to repeat. It fails at once if every member refuses connections."""
        deadline, refusing = time.monotonic() + self._patience_s, set()
        while True:
            url = self._urls[0]
            try:
                with self._leaving_on_failure(url):
                    async with asyncio.timeout(self._attempt_s):
                        return await self._call_as_user(url, method, request)
            except MemberError as error:
                if isinstance(error.__cause__, aiohttp.ClientConnectorError):
                    refusing.add(url)
                if refusing >= set(self._urls) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(RETRY_S)

    async def stream(self, method: str, request: Json) -> AsyncGenerator[Json, None]:
        """It ends only by raising: MemberError, too, when calls have moved on to another member."""
        url = self._urls[0]
        with self._leaving_on_failure(url):
            async with asyncio.timeout(self._attempt_s):
                headers = await self._credentials(url)
                reply = await self._session.post(f"{url}/v3/{method}", json=request, headers=headers)
            self._streams.add(reply)
            try:
                pending = bytearray()
                while url == self._urls[0] and (chunk := await reply.content.readany()):
                    pending += chunk  # a line can be far over aiohttp's limit for one
                    if b"\n" in chunk:
                        *lines, pending = pending.split(b"\n")
                        for message in map(json.loads, lines):
                            if error := _error_of(message):
                                raise ConnectionError(error)
                            yield message["result"]
            finally:
                self._streams.discard(reply)
                reply.close()
            raise ConnectionError("it ended the watch")

    async def _call_as_user(self, url: str, method: str, request: Json) -> Json:
        headers = await self._credentials(url)
        reply = await self._post(url, method, request, headers)
        if headers and "auth" in _error_of(reply):  # tokens expire
            if self._token == headers["Authorization"]:
                self._token = None
            reply = await self._post(url, method, request, await self._credentials(url))
        return _checked(reply)

    async def _credentials(self, url: str) -> dict[str, str]:
        """Calls share one login, since each costs etcd a bcrypt."""
        if not (password := self._settings.etcd_password):
            return {}
        async with self._logging_in:
            if not self._token:
                login = {"name": self._settings.etcd_user, "password": password.get_secret_value()}
                self._token = str(_checked(await self._post(url, "auth/authenticate", login, {}))["token"])
            return {"Authorization": self._token}

    async def _post(self, url: str, method: str, request: Json, headers: dict[str, str]) -> Json:
        async with self._session.post(f"{url}/v3/{method}", json=request, headers=headers) as reply:
            text = await reply.text()
        has_failed = reply.status == 408 or (reply.status >= 500 and "auth" not in text)
        if has_failed or not text.startswith("{"):
            raise ConnectionError(text[:200].strip())
        answer: Json = json.loads(text)
        return answer

    @contextmanager
    def _leaving_on_failure(self, url: str) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if self._urls[0] == url:
                self._token = None  # a restored etcd hangs on a token that is newer than its data
                self._urls.append(self._urls.pop(0))
                for stream in list(self._streams) if self._urls[0] != url else ():
                    stream.close()  # a frozen member would leave it open and silent
            raise MemberError(f"etcd at {url} is not answering: {str(error) or 'timed out'}") from error


def _error_of(reply: Json) -> str:
    """The error message, if any. Its shape differs in streams, and from etcd 3.6."""
    error = reply.get("error") or reply.get("message") or ""
    return str(error.get("message") if isinstance(error, dict) else error)


def _checked(reply: Json) -> Json:
    if error := _error_of(reply):
        raise UnavailableError(f"etcd refused: {error[:200]}")
    return reply
