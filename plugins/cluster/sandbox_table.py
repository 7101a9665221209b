"""The table in etcd of which node owns each sandbox. Every update is a compare-and-swap on the row as it was read.

The entries decide. Each node also has an index of those that name it, so that it need watch no others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from agentenv_host.plugin.cluster import Parcel, Resident
from agentenv_host.plugin.errors import MovedError, UnavailableError
from agentenv_host.plugin.sandboxes import Ending, Reason
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.etcd_members import Json
from agentenv_plugins.cluster.schema import Entry, Owned, State, StoredParcel, Tombstone
from agentenv_plugins.cluster.session import EMPTIED, Session

LOST_KEPT_S = 30 * 86400
"""How long a tombstone is kept for a dead node to find, should it come back."""


@dataclass(frozen=True)
class Row:
    """A sandbox's entry and tombstone, as read at one revision."""

    sandbox_id: str
    entry: Entry | None
    revision: int
    tombstone: Tombstone | None
    indexed_as: State | None = None
    """In this node's index."""


class SandboxTable:
    def __init__(self, session: Session, node_id: str, endings_kept_s: int) -> None:
        self._session = session
        self._keys = session.keys
        self._me = node_id
        self._endings_kept_s = endings_kept_s

    async def read(self, sandbox_id: str) -> Row:
        keys = self._keys
        folders = keys.entries, keys.tombstones, keys.index_of(self._me)
        entry, tombstone, indexed, identity = await self._session.require().get(
            *(folder + sandbox_id for folder in folders), keys.identity
        )
        if not (identity and identity.value and identity.value.decode() == self._session.cluster_id):
            raise UnavailableError(EMPTIED)
        return Row(
            sandbox_id,
            Entry.model_validate_json(entry.value) if entry and entry.value else None,
            entry.revision if entry else 0,
            Tombstone.model_validate_json(tombstone.value) if tombstone and tombstone.value else None,
            Owned.model_validate_json(indexed.value).state if indexed and indexed.value else None,
        )

    async def owned_by(self, node_id: str) -> dict[str, State]:
        """By its index. That may lag behind what a node of the first release has done, so read a row before acting."""
        folder = self._keys.index_of(node_id)
        items = self._session.require().scan(etcd.under(folder))
        return {
            item.key.removeprefix(folder): Owned.model_validate_json(item.value or "").state async for item in items
        }

    async def mend_index(self, node_id: str, row: Row) -> None:
        """Makes that node's index agree with the row."""
        state = row.entry.state if row.entry and row.entry.node == node_id else None
        await self._commit(row, [self._index(node_id, row.sandbox_id, state)])

    async def parcel(self, sandbox_id: str) -> Parcel:
        (item,) = await self._session.require().get(self._keys.parcels + sandbox_id)
        if not (item and item.value):
            raise moved(sandbox_id)
        return StoredParcel.model_validate_json(item.value).parcel

    async def admit(self, sandboxes: Sequence[Resident]) -> None:
        """Adds entries for new sandboxes. Fails without a lease, when other nodes may be failing ours over."""
        entries = [operation for each in sandboxes for operation in self._add(each, "running")]
        if not await self._session.require().commit([self._is_member], entries):
            raise UnavailableError("this node's lease has run out")

    async def register(self, sandbox: Resident, state: State) -> None:
        """Adds the entry of a sandbox that was here before the node joined."""
        row, tombstone = Row(sandbox.sandbox_id, None, 0, None), self._keys.tombstones + sandbox.sandbox_id
        await self._commit(row, self._add(sandbox, state), etcd.absent(tombstone))

    async def set(self, row: Row, state: State, parcel: Parcel | None = None) -> None:
        """Sets the state, and makes this node the owner. Unless the sandbox is stored, its owner must be us or dead."""
        assert row.entry
        sandbox_id, entry = row.sandbox_id, row.entry
        text = entry.model_copy(update={"node": self._me, "state": state}).model_dump_json()
        operations = [etcd.put(self._keys.entries + sandbox_id, text), self._index(self._me, sandbox_id, state)]
        if entry.node != self._me:
            operations.append(self._index(entry.node, sandbox_id, None))
        if parcel:
            operations.append(etcd.put(self._keys.parcels + sandbox_id, StoredParcel(parcel=parcel).model_dump_json()))
        elif state != "locked":
            operations.append(etcd.delete(self._keys.parcels + sandbox_id))
        await self._commit(row, operations, *([] if entry.state == "stored" else self._is_ours_or_orphaned(entry)))

    async def end(self, row: Row, ending: Ending | None) -> None:
        """Replaces the entry with a tombstone. A sandbox with no `ending` never ran, and gets none."""
        assert row.entry
        sandbox_id, entry = row.sandbox_id, row.entry
        folders = self._keys.entries, self._keys.parcels, self._keys.index_of(entry.node)
        operations = [etcd.delete(folder + sandbox_id) for folder in folders]
        if ending:
            tombstone = Tombstone(
                node=self._me, template=entry.template, started_at=entry.started_at, ending=ending, team=entry.team
            )
            owner_may_not_know = entry.node != self._me or ending.reason is Reason.NODE_LOST
            lease = await self._session.lease_for(LOST_KEPT_S if owner_may_not_know else self._endings_kept_s)
            operations.append(etcd.put(self._keys.tombstones + sandbox_id, tombstone.model_dump_json(), lease))
        await self._commit(row, operations, *self._is_ours_or_orphaned(entry))

    @property
    def _is_member(self) -> Json:
        return etcd.present(self._keys.members + self._me)

    def _is_ours_or_orphaned(self, entry: Entry) -> list[Json]:
        return [] if entry.node == self._me else [etcd.absent(self._keys.members + entry.node)]

    def _index(self, node_id: str, sandbox_id: str, state: State | None) -> Json:
        key = self._keys.index_of(node_id) + sandbox_id
        return etcd.put(key, Owned(state=state).model_dump_json()) if state else etcd.delete(key)

    def _add(self, sandbox: Resident, state: State) -> list[Json]:
        entry = Entry(
            node=self._me, state=state, template=sandbox.template, started_at=sandbox.started_at, team=sandbox.team
        )
        text, sandbox_id = entry.model_dump_json(), sandbox.sandbox_id
        return [etcd.put(self._keys.entries + sandbox_id, text), self._index(self._me, sandbox_id, state)]

    async def _commit(self, row: Row, operations: Sequence[Json], *conditions: Json) -> None:
        as_read = etcd.unchanged(self._keys.entries + row.sandbox_id, row.revision)
        if not await self._session.require().commit([as_read, self._is_member, *conditions], operations):
            raise moved(row.sandbox_id)


def moved(sandbox_id: str) -> MovedError:
    return MovedError(f"sandbox {sandbox_id} is changing hands", hint="try again")
