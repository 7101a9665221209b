"""The few calls that we make of etcd, through its JSON gateway.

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
from agentenv_plugins.cluster.connections import watchful_connector
from agentenv_plugins.cluster.settings import ClusterSettings

MAX_OPERATIONS = 128
"""Of one transaction, by etcd's default."""
PAGE = 5000

Json = dict[str, Any]


class CompactedError(UnavailableError):
    """etcd no longer has the changes since that revision."""


@dataclass(frozen=True, slots=True)
class Item:
    key: str
    value: bytes | None
    """None in an event that deletes it."""
    revision: int


def _text(content: str | bytes) -> str:
    return b64encode(content.encode() if isinstance(content, str) else content).decode()


def _item(fields: Json, *, deleted: bool = False) -> Item:
    value = None if deleted else b64decode(fields.get("value", ""))
    return Item(b64decode(fields["key"]).decode(), value, int(fields["mod_revision"]))


def _under(folder: str) -> Json:
    return {"key": _text(f"{folder}/"), "range_end": _text(f"{folder}0")}  # "0" comes next after "/"


def put(key: str, value: str, lease: int = 0) -> Json:
    return {"request_put": {"key": _text(key), "value": _text(value), "lease": lease}}


def delete(key: str) -> Json:
    return {"request_delete_range": {"key": _text(key)}}


def unchanged(key: str, revision: int) -> Json:
    return {"key": _text(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}


def absent(key: str) -> Json:
    return unchanged(key, 0)


def present(key: str) -> Json:
    return absent(key) | {"result": "GREATER"}


class Etcd:
    """A call that fails raises UnavailableError and is not repeated, since it may have taken effect."""

    def __init__(self, settings: ClusterSettings, timeout_scale: float) -> None:
        self._settings = settings
        self._endpoints = list(settings.etcd)
        self._timeout_s = settings.timeout_s * timeout_scale
        self._token: str | None = None
        self._session = aiohttp.ClientSession(
            connector=watchful_connector(settings.tls(for_etcd=True), self._timeout_s),
            # A member that is cut off from the others then ends our watch, rather than leave it silent.
            headers={"Grpc-Metadata-Hasleader": "true"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def get(self, *keys: str) -> list[Item | None]:
        """As they all are at one moment, after every write that has been acknowledged."""
        reply = await self._call("kv/txn", {"success": [{"request_range": {"key": _text(key)}} for key in keys]})
        return [next(map(_item, each["response_range"].get("kvs", ())), None) for each in reply["responses"]]

    async def revision(self, key: str) -> int:
        """Of the whole store. `key` is any that we may read."""
        return int((await self._call("kv/range", {"key": _text(key)}))["header"]["revision"])

    async def scan(self, folder: str, revision: int) -> AsyncIterator[Item]:
        query = _under(folder) | {"limit": PAGE, "revision": revision}
        while True:
            reply = await self._call("kv/range", query)
            for item in map(_item, reply.get("kvs", ())):
                yield item
            if not reply.get("more"):
                return
            query["key"] = _text(f"{item.key}\0")

    async def commit(self, conditions: Sequence[Json], operations: Sequence[Json]) -> int | None:
        """The new revision, or None if a condition does not hold."""
        reply = await self._call("kv/txn", {"compare": conditions, "success": operations})
        return int(reply["header"]["revision"]) if reply.get("succeeded") else None

    async def grant(self, ttl_s: int) -> int:
        return int((await self._call("lease/grant", {"TTL": ttl_s}))["ID"])

    async def renew(self, lease: int) -> bool:
        """False if it has run out."""
        return int((await self._call("lease/keepalive", {"ID": lease}))["result"].get("TTL", 0)) > 0

    async def watch(self, folder: str, after_revision: int) -> AsyncIterator[list[Item]]:
        """Changes in order, with those of one transaction together. It ends only by raising."""
        request = {"create_request": _under(folder) | {"start_revision": after_revision + 1}}
        options: Json = {"timeout": aiohttp.ClientTimeout(connect=self._timeout_s), "headers": self._login()}
        with self._reaching() as endpoint:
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
        options: Json = {"timeout": aiohttp.ClientTimeout(self._timeout_s), "headers": self._login()}
        with self._reaching() as endpoint:
            async with self._session.post(f"{endpoint}/v3/{method}", json=request, **options) as reply:
                text = await reply.text()
            if reply.status == 503 or not text.startswith("{"):
                raise ConnectionError(text[:200].strip())
            answer: Json = json.loads(text)
            return answer

    def _login(self) -> dict[str, str]:
        return {"Authorization": self._token} if self._token else {}

    @contextmanager
    def _reaching(self) -> Iterator[str]:
        """After a failure, the next call goes to another endpoint."""
        endpoint = self._endpoints[0]
        try:
            yield endpoint
        except (aiohttp.ClientError, OSError, ValueError) as error:
            self._token = None  # one that is newer than a restored etcd makes it wait, rather than refuse
            if self._endpoints[0] == endpoint:
                self._endpoints.append(self._endpoints.pop(0))
            raise UnavailableError(f"etcd at {endpoint} is not answering: {str(error) or 'timed out'}") from error


def _error_of(reply: Json) -> str:
    """In a stream, and from 3.6, the error has another shape."""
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
