"""Repeats a reply, or undoes what a request made. Tokens are not stored again: a replay asks each sandbox's record."""

import json
from contextlib import suppress
from typing import Any

from aiohttp import web

from agentenv_host.plugin.errors import NotFoundError
from agentenv_host.plugin.idempotency import REPLAYED_HEADER
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_plugins.idempotency.receipts import Receipt, StoredReply

_TOKENS = "envdAccessToken", "trafficAccessToken"


def to_store(response: web.Response) -> StoredReply:
    def without_tokens(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | dict.fromkeys(_TOKENS) if _is_connection(fields) else fields

    body = json.loads(response.body, object_hook=without_tokens) if isinstance(response.body, bytes) else None
    return StoredReply(status=response.status, body=body)


def _is_connection(fields: dict[str, Any]) -> bool:
    return fields.keys() >= {"sandboxID", *_TOKENS}


class Results:
    def __init__(self, sandboxes: Sandboxes, nodes: Nodes | None) -> None:
        self._sandboxes = sandboxes
        self._nodes = nodes

    async def replay(self, reply: StoredReply) -> web.Response:
        """Raises NotFoundError, which says why, if the sandbox has ended since."""
        headers = {REPLAYED_HEADER: "true"}
        if reply.body is None:
            return web.Response(status=reply.status, headers=headers)
        return web.json_response(await self._with_tokens(reply.body), status=reply.status, headers=headers)

    async def undo(self, receipt: Receipt) -> None:
        for sandbox_id in receipt.sandbox_ids:
            with suppress(NotFoundError):
                if nodes := self._nodes:
                    await nodes.call(nodes.me, "DELETE", f"/sandboxes/{sandbox_id}")
                else:
                    await self._sandboxes.kill(sandbox_id)
        for name in receipt.snapshots:
            with suppress(NotFoundError):
                await self._sandboxes.delete_snapshot(name)

    async def _with_tokens(self, value: Any) -> Any:
        if isinstance(value, list):
            return [await self._item(item) for item in value]
        if not isinstance(value, dict):
            return value
        if not _is_connection(value):
            return {name: await self._with_tokens(inner) for name, inner in value.items()}
        if nodes := self._nodes:
            described = await nodes.call(nodes.me, "GET", f"/sandboxes/{value['sandboxID']}")
        else:
            described = (await self._sandboxes.connection(value["sandboxID"])).model_dump(by_alias=True)
        return value | {name: described[name] for name in _TOKENS}

    async def _item(self, item: Any) -> Any:
        """Each outcome of a fork fails alone."""
        try:
            return await self._with_tokens(item)
        except NotFoundError as error:
            if isinstance(item, dict) and item.keys() == {"sandbox"}:
                return {"error": {"code": 404, "message": str(error)}}
            raise
