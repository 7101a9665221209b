"""Keeps the list of nodes that may own sandboxes, and makes the indexes that the first release does not keep."""

import asyncio

from agentenv_host.plugin.errors import MovedError
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.sandbox_table import SandboxTable
from agentenv_plugins.cluster.schema import Entry, Owner
from agentenv_plugins.cluster.session import Session

RETRY_S = 0.1

_INDEXED, _UNINDEXED = (Owner(indexed=each).model_dump_json() for each in (True, False))


class Indexer:
    def __init__(self, session: Session, table: SandboxTable, node_id: str) -> None:
        self._session = session
        self._keys = session.keys
        self._table = table
        self._me = node_id

    async def update(self) -> None:
        """Such a node's index is made when it has been upgraded, or is lost."""
        view, client = self._session.view, self._session.require()
        for member in list(view.members.values()):
            if member.runs_first_release and view.owners.get(member.id) != Owner(indexed=False):
                await client.commit([], [etcd.put(self._keys.owners + member.id, _UNINDEXED)])
        unindexed = {node_id for node_id, owner in view.owners.items() if not owner.indexed}
        if due := {node_id for node_id in unindexed if node_id == self._me or node_id not in view.members}:
            await self._index(due)

    async def forget_if_empty(self, node_id: str) -> None:
        """A lost node."""
        keys = self._keys
        is_gone = etcd.absent(keys.members + node_id), etcd.empty(etcd.under(keys.index_of(node_id)))
        conditions = [*is_gone, etcd.equal(keys.owners + node_id, _INDEXED)]
        await self._session.require().commit(conditions, [etcd.delete(keys.owners + node_id)])

    async def _index(self, node_ids: set[str]) -> None:
        """The one use of a scan of all entries. It also finds nodes that were lost before any other was upgraded."""
        keys, client, seen, sandboxes = self._keys, self._session.require(), set(), []
        async for item in client.scan(etcd.under(keys.entries)):
            seen.add(node_id := Entry.model_validate_json(item.value or "").node)
            if node_id in node_ids:
                sandboxes.append((node_id, item.key.removeprefix(keys.entries)))
        for node_id, sandbox_id in sandboxes:
            await self._mend(node_id, sandbox_id)
        for node_id in seen - self._session.view.owners.keys():
            await client.commit([etcd.absent(key := keys.owners + node_id)], [etcd.put(key, _UNINDEXED)])
        for node_id in node_ids:
            is_still_lost = [] if node_id == self._me else [etcd.absent(keys.members + node_id)]
            await client.commit(is_still_lost, [etcd.put(keys.owners + node_id, _INDEXED)])

    async def _mend(self, node_id: str, sandbox_id: str) -> None:
        while True:
            try:
                return await self._table.mend_index(node_id, await self._table.read(sandbox_id))
            except MovedError:  # the entry has changed since it was read, or our lease has run out
                await asyncio.sleep(RETRY_S)
