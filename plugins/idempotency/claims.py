"""Lets one node of a cluster at a time serve a key, and shares the receipt with the others once it has a reply."""

import logging
from dataclasses import replace

from agentenv_host.plugin.callers import acting_as, current_caller
from agentenv_host.plugin.errors import HostError, UnavailableError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.nodes import Nodes
from agentenv_plugins.idempotency.digests import Digests
from agentenv_plugins.idempotency.receipts import Receipt
from agentenv_plugins.idempotency.settings import IdempotencySettings

log = logging.getLogger(__name__)

SETTLE_PATH = "/idempotency-keys/{id}/settle"
_FOLDER = "idempotency/"


class Claims:
    """As on a host without a cluster, where every key is its own."""

    async def take(self, digests: Digests) -> Receipt | None:
        """None if this node now has the claim. Otherwise the claim or the receipt that is in the way."""
        return None

    async def end(self, key: str, receipt: Receipt | None) -> bool:
        """Replaces this node's claim with the receipt, or else frees the key. False if another has taken it over."""
        return True

    async def wait_for(self, key: str, claim: Receipt) -> None:
        """Until another node's claim has ended."""


class ClusterClaims(Claims):
    def __init__(self, host: Host, nodes: Nodes) -> None:
        self._host = host
        self._nodes = nodes

    async def take(self, digests: Digests) -> Receipt | None:
        mine = Receipt(request=digests.request, node=self._nodes.me)
        while not await self._swap(digests.key, None, mine):
            if text := await self._nodes.read(_FOLDER + digests.key):
                found = Receipt.model_validate_json(text)
                return None if (found.node, found.request) == (mine.node, mine.request) else found
        return None

    async def end(self, key: str, receipt: Receipt | None) -> bool:
        try:
            return await self._replace(key, self._nodes.me, receipt)
        except UnavailableError as error:  # The claim stays, and a retry will have this node settle it.
            log.warning("the other nodes have not been told what came of an idempotency key: %s", error)
            return True

    async def wait_for(self, key: str, claim: Receipt) -> None:
        assert claim.node
        if self._nodes.is_lost(claim.node):  # and with it whatever it had started
            await self._replace(key, claim.node, None)
            return
        try:
            with acting_as(replace(current_caller(), is_admin=True)):  # only nodes may call that route
                await self._nodes.call(claim.node, "POST", SETTLE_PATH.format(id=key))
        except HostError as error:
            raise UnavailableError(f"the first request with this key is not settled: {error}") from error

    async def _replace(self, key: str, node_id: str, receipt: Receipt | None) -> bool:
        text = await self._nodes.read(_FOLDER + key)
        if text and Receipt.model_validate_json(text).node != node_id:
            return False
        return await self._swap(key, text, receipt)

    async def _swap(self, key: str, old: str | None, new: Receipt | None) -> bool:
        text = new.model_dump_json() if new else None
        return await self._nodes.swap(_FOLDER + key, old, text, self._host.settings(IdempotencySettings).kept_s)
