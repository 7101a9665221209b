"""Who owns each sandbox. Every change is one transaction, which holds only if the entry is as it was read."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from agentenv_host.plugin.cluster import Parcel, Resident
from agentenv_host.plugin.errors import MovedError, UnavailableError
from agentenv_host.plugin.sandboxes import Ending, Reason
from agentenv_plugins.cluster import etcd
from agentenv_plugins.cluster.schema import Entry, Grave, Package, State
from agentenv_plugins.cluster.session import EMPTIED, Session

LOST_KEPT_S = 30 * 86400
"""For the node to learn of it, should that come back."""
GRAVES_PER_LEASE_S = 600


@dataclass(frozen=True)
class Reading:
    sandbox_id: str
    entry: Entry | None
    revision: int
    grave: Grave | None


class Ledger:
    def __init__(self, session: Session, node_id: str, endings_kept_s: int) -> None:
        self._session = session
        self._keys = session.keys
        self._me = node_id
        self._endings_kept_s = endings_kept_s
        self._leases: dict[int, tuple[object, int]] = {}

    async def read(self, sandbox_id: str) -> Reading:
        keys = self._keys
        entry, grave, identity = await self._session.require().get(
            keys.entries + sandbox_id, keys.graves + sandbox_id, keys.identity
        )
        if not (identity and identity.value and identity.value.decode() == self._session.cluster_id):
            raise UnavailableError(EMPTIED)
        return Reading(
            sandbox_id,
            Entry.model_validate_json(entry.value) if entry and entry.value else None,
            entry.revision if entry else 0,
            Grave.model_validate_json(grave.value) if grave and grave.value else None,
        )

    async def parcel(self, sandbox_id: str) -> Parcel:
        (item,) = await self._session.require().get(self._keys.parcels + sandbox_id)
        if not (item and item.value):
            raise moved(sandbox_id)
        return Package.model_validate_json(item.value).parcel

    async def admit(self, sandboxes: Sequence[Resident]) -> None:
        """Not while the others may be reporting this node's sandboxes as lost."""
        entries = [etcd.put(self._keys.entries + each.sandbox_id, self._first(each, "running")) for each in sandboxes]
        if not await self._session.require().commit([self._is_member], entries):
            raise UnavailableError("this node's lease has run out")

    async def register(self, sandbox: Resident, state: State) -> None:
        """One that was here before the node joined."""
        key, grave = self._keys.entries + sandbox.sandbox_id, self._keys.graves + sandbox.sandbox_id
        reading = Reading(sandbox.sandbox_id, None, 0, None)
        await self._commit(reading, [etcd.put(key, self._first(sandbox, state))], etcd.absent(grave))

    async def set(self, reading: Reading, state: State, parcel: Parcel | None = None) -> None:
        """It becomes this node's. Unless it was stored, that needs its own node to be gone."""
        assert reading.entry
        sandbox_id, entry = reading.sandbox_id, reading.entry
        text = entry.model_copy(update={"node": self._me, "state": state}).model_dump_json()
        operations = [etcd.put(self._keys.entries + sandbox_id, text)]
        if parcel:
            operations.append(etcd.put(self._keys.parcels + sandbox_id, Package(parcel=parcel).model_dump_json()))
        elif state != "locked":
            operations.append(etcd.delete(self._keys.parcels + sandbox_id))
        await self._commit(reading, operations, *([] if entry.state == "stored" else self._is_ours_or_orphaned(entry)))

    async def end(self, reading: Reading, ending: Ending | None) -> None:
        """Without an ending, it never ran."""
        assert reading.entry
        sandbox_id, entry = reading.sandbox_id, reading.entry
        operations = [etcd.delete(folder + sandbox_id) for folder in (self._keys.entries, self._keys.parcels)]
        if ending:
            grave = Grave(node=self._me, template=entry.template, started_at=entry.started_at, ending=ending)
            is_news_to_its_node = entry.node != self._me or ending.reason is Reason.NODE_LOST
            lease = await self._lease_for(LOST_KEPT_S if is_news_to_its_node else self._endings_kept_s)
            operations.append(etcd.put(self._keys.graves + sandbox_id, grave.model_dump_json(), lease))
        await self._commit(reading, operations, *self._is_ours_or_orphaned(entry))

    @property
    def _is_member(self) -> etcd.Json:
        return etcd.present(self._keys.members + self._me)

    def _is_ours_or_orphaned(self, entry: Entry) -> list[etcd.Json]:
        return [] if entry.node == self._me else [etcd.absent(self._keys.members + entry.node)]

    def _first(self, sandbox: Resident, state: State) -> str:
        entry = Entry(node=self._me, state=state, template=sandbox.template, started_at=sandbox.started_at)
        return entry.model_dump_json()

    async def _commit(self, reading: Reading, operations: Sequence[etcd.Json], *conditions: etcd.Json) -> None:
        as_read = etcd.unchanged(self._keys.entries + reading.sandbox_id, reading.revision)
        if not await self._session.require().commit([as_read, self._is_member, *conditions], operations):
            raise moved(reading.sandbox_id)

    async def _lease_for(self, kept_s: int) -> int:
        """One lease serves all the graves of some minutes, so that an end costs one write."""
        period = self._session.cluster_id, time.monotonic() // GRAVES_PER_LEASE_S
        if self._leases.get(kept_s, (None, 0))[0] != period:
            self._leases[kept_s] = period, await self._session.require().grant(kept_s + GRAVES_PER_LEASE_S)
        return self._leases[kept_s][1]


def moved(sandbox_id: str) -> MovedError:
    return MovedError(f"sandbox {sandbox_id} is changing hands", hint="try again")
