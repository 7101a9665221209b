"""A small etcd client, over etcd's JSON gateway.

The maintained Python clients either block or bring gRPC's own threads. The gateway needs only aiohttp.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from agentenv_host.plugin.errors import UnavailableError
from agentenv_plugins.cluster.keepalive import keepalive_connector
from agentenv_plugins.cluster.settings import ClusterSettings

MAX_OPERATIONS = 128
"""etcd's default limit for one transaction."""
PAGE = 5000

Json = dict[str, Any]


class CompactedError(UnavailableError):
    """etcd no longer has the changes since that revision."""


@dataclass(frozen=True, slots=True)
class Item:
    key: str
    value: bytes | None
    """None in a delete event."""
    revision: int


def _base64(content: str | bytes) -> str:
    return b64encode(content.encode() if isinstance(content, str) else content).decode()


def _item(fields: Json, *, deleted: bool = False) -> Item:
    value = None if deleted else b64decode(fields.get("value", ""))
    return Item(b64decode(fields["key"]).decode(), value, int(fields["mod_revision"]))


def _prefix_range(folder: str) -> Json:
    return {"key": _base64(f"{folder}/"), "range_end": _base64(f"{folder}0")}  # "0" comes next after "/"


def put(key: str, value: str, lease: int = 0) -> Json:
    return {"request_put": {"key": _base64(key), "value": _base64(value), "lease": lease}}


def delete(key: str) -> Json:
    return {"request_delete_range": {"key": _base64(key)}}


def unchanged(key: str, revision: int) -> Json:
    return {"key": _base64(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}


def equal(key: str, value: str) -> Json:
    return {"key": _base64(key), "target": "VALUE", "result": "EQUAL", "value": _base64(value)}


def absent(key: str) -> Json:
    return unchanged(key, 0)


def present(key: str) -> Json:
    return absent(key) | {"result": "GREATER"}


class Etcd:
    """A failed call raises UnavailableError and is not retried, since it may have taken effect."""

    def __init__(self, settings: ClusterSettings, timeout_scale: float) -> None:
        self._settings = settings
        self._endpoints = list(settings.etcd)
        self._timeout_s = settings.timeout_s * timeout_scale
        self._token: str | None = None
        self._session = aiohttp.ClientSession(
            connector=keepalive_connector(settings.tls(for_etcd=True), self._timeout_s),
            # An etcd member that loses its leader then ends our watch, rather than leave it silent.
            headers={"Grpc-Metadata-Hasleader": "true"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def get(self, *keys: str) -> list[Item | None]:
        """A linearizable read of all the keys at one revision."""
        reply = await self._call("kv/txn", {"success": [{"request_range": {"key": _base64(key)}} for key in keys]})
        return [next(map(_item, each["response_range"].get("kvs", ())), None) for each in reply["responses"]]

    async def revision(self, key: str) -> int:
        """The current revision of the whole store. `key` is any key that we may read."""
        return int((await self._call("kv/range", {"key": _base64(key)}))["header"]["revision"])

    async def scan(self, folder: str, revision: int) -> AsyncIterator[Item]:
        query = _prefix_range(folder) | {"limit": PAGE, "revision": revision}
        while True:
            reply = await self._call("kv/range", query)
            for item in map(_item, reply.get("kvs", ())):
                yield item
            if not reply.get("more"):
                return
            query["key"] = _base64(f"{item.key}\0")

    async def commit(self, conditions: Sequence[Json], operations: Sequence[Json]) -> int | None:
        """The new revision, or None if a condition does not hold."""
        reply = await self._call("kv/txn", {"compare": conditions, "success": operations})
        return int(reply["header"]["revision"]) if reply.get("succeeded") else None

    async def grant(self, ttl_s: int) -> int:
        return int((await self._call("lease/grant", {"TTL": ttl_s}))["ID"])

    async def renew(self, lease: int) -> bool:
        """False if the lease has expired."""
        return int((await self._call("lease/keepalive", {"ID": lease}))["result"].get("TTL", 0)) > 0

    async def watch(self, folder: str, after_revision: int) -> AsyncIterator[list[Item]]:
        """Yields changes in order, grouped by transaction. It ends only by raising."""
        request = {"create_request": _prefix_range(folder) | {"start_revision": after_revision + 1}}
        options: Json = {"timeout": aiohttp.ClientTimeout(connect=self._timeout_s), "headers": self._auth_headers()}
        with self._current_endpoint() as endpoint:
            async with self._session.post(f"{endpoint}/v3/watch", json=request, **options) as reply:
                pending = bytearray()
                async for chunk in reply.content.iter_any():  # a line can be far over aiohttp's limit for one
                    pending += chunk
                    if b"\n" in chunk:
                        *lines, pending = pending.split(b"\n")
                        for line in lines:
                            yield _changes(json.loads(line))
            raise ConnectionError("it ended the watch")

    async def _call(self, method: str, request: Json) -> Json:
        settings = self._settings
        reply = await self._post(method, request) if self._token or not settings.etcd_password else None
        if settings.etcd_password and (reply is None or "auth" in _error_of(reply)):  # tokens expire
            self._token = None
            login = {"name": settings.etcd_user, "password": settings.etcd_password.get_secret_value()}
            self._token = _checked(await self._post("auth/authenticate", login))["token"]
            reply = await self._post(method, request)
        return _checked(reply or {})

    async def _post(self, method: str, request: Json) -> Json:
        options: Json = {"timeout": aiohttp.ClientTimeout(self._timeout_s), "headers": self._auth_headers()}
        with self._current_endpoint() as endpoint:
            async with self._session.post(f"{endpoint}/v3/{method}", json=request, **options) as reply:
                text = await reply.text()
            if reply.status == 503 or not text.startswith("{"):
                raise ConnectionError(text[:200].strip())
            answer: Json = json.loads(text)
            return answer

    def _auth_headers(self) -> dict[str, str]:
        return {"Authorization": self._token} if self._token else {}

    @contextmanager
    def _current_endpoint(self) -> Iterator[str]:
        """Yields the endpoint to call. After a failure, the next call goes to another."""
        endpoint = self._endpoints[0]
        try:
            yield endpoint
        except (aiohttp.ClientError, OSError, ValueError) as error:
            self._token = None  # a restored etcd hangs on a token that is newer than its data, rather than refuse it
            if self._endpoints[0] == endpoint:
                self._endpoints.append(self._endpoints.pop(0))
            raise UnavailableError(f"etcd at {endpoint} is not answering: {str(error) or 'timed out'}") from error


def _error_of(reply: Json) -> str:
    """The error message, if any. Its shape differs in streams, and from etcd 3.6."""
    error = reply.get("error") or reply.get("message") or ""
    return str(error.get("message") if isinstance(error, dict) else error)


def _checked(reply: Json) -> Json:
    if error := _error_of(reply):
        raise UnavailableError(f"etcd refused: {error[:200]}")
    return reply


def _changes(reply: Json) -> list[Item]:
    result = _checked(reply)["result"]
    if result.get("compact_revision"):
        raise CompactedError("etcd has compacted changes that this node has not seen")
    if result.get("canceled"):
        raise UnavailableError(f"etcd ended the watch: {result.get('cancel_reason')}")
    return [_item(event["kv"], deleted=event.get("type") == "DELETE") for event in result.get("events", ())]
