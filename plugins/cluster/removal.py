"""Removes a node that is gone for good. Each step may be repeated, and the node may come back during any.

1. List its pins.
2. Mark it as removed, unless it is a member. It cannot rejoin until it has replaced all its pins with new ones.
3. Take over its stored sandboxes, and end the rest.
4. Take over its templates and volumes, and only then take away the pins of step 1.
"""

import asyncio
import logging
import re
from contextlib import suppress
from dataclasses import dataclass

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.cluster import Node
from agentenv_host.plugin.errors import ConflictError, MovedError, NotFoundError, UnavailableError
from agentenv_host.plugin.operations import Call, Reply, operation
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.failover import PARALLEL, Failover
from agentenv_plugins.cluster.sandbox_table import SandboxTable
from agentenv_plugins.cluster.schema import Entry, Removed
from agentenv_plugins.cluster.session import Session

log = logging.getLogger(__name__)


class RemovedNode(Reply):
    """The counts are of this call alone."""

    moved_sandboxes: int
    ended_sandboxes: int
    freed_pins: int
    unstored_templates: list[str]
    """Those that are not in the store. Unless a member is still uploading one, it can only be deleted."""


@dataclass(frozen=True)
class Removal:
    _session: Session
    _table: SandboxTable
    _failover: Failover
    _node: Node

    async def remove(self, node_id: str) -> RemovedNode:
        client, keys = self._session.require(), self._session.keys
        is_member = ConflictError(
            f"node {node_id} is a member of the cluster", hint="drain it, stop it, and wait for cluster.lost_after_s"
        )
        if node_id == "self" or node_id in self._session.view.members:
            raise is_member
        if not re.fullmatch("[0-9a-f]{8}", node_id):
            raise _unknown(node_id)
        if not self._session.may_fail_over:
            hint = "try again after cluster.lost_after_s"
            raise UnavailableError("this node has only just joined, and others may be about to", hint=hint)
        pins, (mark,) = await self._node.pins_of(node_id), await client.get(keys.removed + node_id)
        if not (pins or mark or node_id in self._session.view.owners or await self._sandboxes_of(node_id)):
            raise _unknown(node_id)
        marking = etcd.put(keys.removed + node_id, Removed().model_dump_json())
        if not (marked_at := await client.commit([etcd.absent(keys.members + node_id)], [marking])):
            raise is_member

        states: list[str | None] = []
        while sandbox_ids := await self._sandboxes_of(node_id):
            if any(await client.get(keys.members + node_id)):
                raise is_member
            for start in range(0, len(sandbox_ids), PARALLEL):
                batch = sandbox_ids[start : start + PARALLEL]
                states += await asyncio.gather(*(self._settle(node_id, each) for each in batch))
        forgetting = [etcd.delete(keys.owners + node_id), etcd.delete_all(etcd.under(keys.index_of(node_id)))]
        if not await client.commit([etcd.unchanged(keys.removed + node_id, marked_at)], forgetting):
            raise ConflictError(f"node {node_id} is coming back, or another request is removing it", hint="try again")
        await self._session.require_templates()
        unstored = await self._node.free_pins(pins)
        log.info("node %s is removed, and its %d pins are freed", node_id, len(pins))
        return RemovedNode(
            moved_sandboxes=states.count("stored") + states.count("locked"),
            ended_sandboxes=states.count("running") + states.count("paused"),
            freed_pins=len(pins),
            unstored_templates=list(unstored),
        )

    async def _sandboxes_of(self, node_id: str) -> list[str]:
        """By the entries rather than its index, since one that is missed would lose its snapshot."""
        client, folder = self._session.require(), self._session.keys.entries
        return [
            item.key.removeprefix(folder)
            async for item in client.scan(etcd.under(folder))
            if Entry.model_validate_json(item.value or "").node == node_id
        ]

    async def _settle(self, node_id: str, sandbox_id: str) -> str | None:
        """Returns the state that it had, unless another node was quicker."""
        with suppress(MovedError):
            if (entry := (row := await self._table.read(sandbox_id)).entry) and entry.node == node_id:
                await self._failover.fail_over(row, removing=True)
                return entry.state
        return None


def _unknown(node_id: str) -> NotFoundError:
    return NotFoundError(f"the cluster has no sandbox or pin of a node {node_id[:64]!r}")


@dataclass(frozen=True)
class RemovalRoutes:
    _removal: Removal | None

    @operation("DELETE", "/nodes/{id}", status=200, access=Access.ADMIN)
    async def remove(self, call: Call) -> RemovedNode:
        """Remove a node that is gone for good: end what only it had, take over the rest, and free its pins."""
        if not self._removal:
            raise ConflictError("this host is in no cluster that can remove a node")
        return await self._removal.remove(call.id)
