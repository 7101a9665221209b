"""A small etcd client, over etcd's JSON gateway.

The maintained Python clients either block or bring gRPC's own threads. The gateway needs only aiohttp.
"""

import time
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from agentenv_host.plugin.errors import UnavailableError
from agentenv_plugins.cluster.etcd_members import EtcdMembers, Json
from agentenv_plugins.cluster.settings import ClusterSettings

OPERATIONS_IN_A_LIST = 100
"""By default etcd takes 128, less those of the transactions around it."""
PAGE = 5000


class CompactedError(UnavailableError):
    """etcd no longer has the changes since that revision."""


@dataclass(frozen=True, slots=True)
class Item:
    key: str
    value: bytes | None
    """None in a delete event."""
    revision: int


class Range(NamedTuple):
    start: str
    end: str

    def as_json(self) -> Json:
        return {"key": _base64(self.start), "range_end": _base64(self.end)}


def under(prefix: str) -> Range:
    return Range(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))


def _base64(content: str) -> str:
    return b64encode(content.encode()).decode()


def _item(fields: Json, *, deleted: bool = False) -> Item:
    value = None if deleted else b64decode(fields.get("value", ""))
    return Item(b64decode(fields["key"]).decode(), value, int(fields["mod_revision"]))


def _found(response: Json) -> Item | None:
    return next(map(_item, response["response_range"].get("kvs", ())), None)


def _read(key: str) -> Json:
    return {"request_range": {"key": _base64(key)}}


def _nested(conditions: Sequence[Json], then: Sequence[Json], otherwise: Sequence[Json] = ()) -> Json:
    return {"request_txn": {"compare": conditions, "success": then, "failure": otherwise}}


def put(key: str, value: str, lease: int = 0) -> Json:
    return {"request_put": {"key": _base64(key), "value": _base64(value), "lease": lease}}


def delete(key: str) -> Json:
    return {"request_delete_range": {"key": _base64(key)}}


def delete_all(keys: Range) -> Json:
    return {"request_delete_range": keys.as_json()}


def unchanged(key: str, revision: int) -> Json:
    return {"key": _base64(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}


def equal(key: str, value: str) -> Json:
    return {"key": _base64(key), "target": "VALUE", "result": "EQUAL", "value": _base64(value)}


def absent(key: str) -> Json:
    return unchanged(key, 0)


def present(key: str) -> Json:
    return absent(key) | {"result": "GREATER"}


def empty(keys: Range) -> Json:
    return absent(keys.start) | keys.as_json()


class Etcd:
    """A call raises UnavailableError only when no member has served it. A commit may then still have taken effect."""

    def __init__(self, settings: ClusterSettings, timeout_scale: float, receipts: str) -> None:
        """Nobody else may write the keys that start with `receipts`."""
        self._members = EtcdMembers(settings, timeout_scale)
        self._receipts = receipts
        self._free_receipts: list[str] = []
        self._receipt_count = 0
        self._serial = time.time_ns()

    async def close(self) -> None:
        await self._members.close()

    async def get(self, *keys: str) -> list[Item | None]:
        """A linearizable read of all the keys at one revision."""
        reply = await self._members.call("kv/txn", {"success": list(map(_read, keys))})
        return list(map(_found, reply["responses"]))

    async def revision(self, key: str) -> int:
        """The current revision of the whole store. `key` is any key that we may read."""
        return int((await self._members.call("kv/range", {"key": _base64(key)}))["header"]["revision"])

    async def scan(self, keys: Range, revision: int = 0) -> AsyncIterator[Item]:
        """All at one revision: by default, the current one."""
        query = keys.as_json() | {"limit": PAGE, "revision": revision}
        while True:
            reply = await self._members.call("kv/range", query)
            for item in map(_item, reply.get("kvs", ())):
                yield item
            if not reply.get("more"):
                return
            query |= {"key": _base64(f"{item.key}\0"), "revision": query["revision"] or reply["header"]["revision"]}

    async def commit(self, conditions: Sequence[Json], operations: Sequence[Json]) -> int | None:
        """The new revision, or None if a condition does not hold.

        It takes effect once, though it may be sent to several members, and a frozen one may act on it much later.
        Each commit has a receipt key to itself, and runs only if its serial number is above the one there. It leaves
        its number and its outcome there, which is what a repeat finds.
        """
        if not self._free_receipts:
            self._free_receipts.append(f"{self._receipts}{self._receipt_count}")
            self._receipt_count += 1
        receipt = self._free_receipts.pop()
        try:
            return await self._commit_once(receipt, conditions, operations)
        finally:
            self._free_receipts.append(receipt)

    async def _commit_once(self, receipt: str, conditions: Sequence[Json], operations: Sequence[Json]) -> int | None:
        starts = range(0, len(operations), OPERATIONS_IN_A_LIST)
        lists = [_nested([], operations[start : start + OPERATIONS_IN_A_LIST]) for start in starts]
        while True:
            self._serial += 1
            serial = f"{self._serial:020}"
            done, refused = f"{serial} done", f"{serial} refused"
            is_new = equal(receipt, serial) | {"result": "LESS"}  # which no absent key is
            make_receipt = _nested([absent(receipt)], [put(receipt, "0")])
            request = {
                "compare": [is_new, *conditions],
                "success": [put(receipt, done), *lists],  # etcd checks its quota only if a put is at this level
                "failure": [_read(receipt), _nested([is_new], [put(receipt, refused)], [make_receipt])],
            }
            reply = await self._members.call("kv/txn", request)
            if reply.get("succeeded"):
                return int(reply["header"]["revision"])
            read, refusing = reply["responses"]
            if refusing["response_txn"].get("succeeded"):
                return None
            if (found := _found(read)) and found.value:
                if (text := found.value.decode()) in (done, refused):
                    return found.revision if text == done else None
                self._serial = max(self._serial, int(text.split()[0]))  # the clock has gone back since the last agent

    async def grant(self, ttl_s: int) -> int:
        """A repeat leaves a lease with no keys, which expires."""
        return int((await self._members.call("lease/grant", {"TTL": ttl_s}))["ID"])

    async def renew(self, lease: int) -> bool:
        """False if the lease has expired."""
        return int((await self._members.call("lease/keepalive", {"ID": lease}))["result"].get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        """With its keys. One that is gone already is no error."""
        try:
            await self._members.call("lease/revoke", {"ID": lease})
        except UnavailableError as error:
            if "lease not found" not in error.message:
                raise

    async def watch(self, keys: Range, after_revision: int) -> AsyncGenerator[tuple[list[Item], int], None]:
        """Yields changes in order, and the revision up to which all have come. It ends only by raising."""
        request = keys.as_json() | {"start_revision": after_revision + 1, "progress_notify": True}
        async with aclosing(self._members.stream("watch", {"create_request": request})) as results:
            async for result in results:
                if result.get("compact_revision"):
                    raise CompactedError("etcd has compacted changes that this node has not seen")
                if result.get("canceled"):
                    raise UnavailableError(f"etcd ended the watch: {result.get('cancel_reason')}")
                items = [_item(each["kv"], deleted=each.get("type") == "DELETE") for each in result.get("events", ())]
                if not result.get("created"):
                    yield items, items[-1].revision if items else int(result["header"]["revision"])
