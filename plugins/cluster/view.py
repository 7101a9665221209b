"""This node's cache of the watched etcd keys: the members, and its own index. No I/O."""

import asyncio
from collections.abc import Sequence

from agentenv_host.plugin.errors import UnavailableError
from agentenv_plugins.cluster.etcd import Item
from agentenv_plugins.cluster.schema import Keys, Member, Owned, Owner, State

_LOST = "the sandbox was killed or reached its end of life [reason=node_lost host_fault=true]: its node {} was lost"


class View:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.members: dict[str, Member] = {}
        self.owners: dict[str, Owner] = {}
        self.owned: dict[str, State] = {}
        self.is_loaded = False
        self.members_changed = asyncio.Event()
        self.released_member_changed = asyncio.Event()
        """A node of the first release has come, gone or been upgraded."""
        self._released_members: set[str] = set()
        self._departures: dict[str, asyncio.Future[str]] = {}

    @property
    def has_released_member(self) -> bool:
        return bool(self._released_members)

    def loaded_members(self) -> dict[str, Member]:
        if not self.is_loaded:
            raise UnavailableError("this node has not reached etcd yet, and so knows no others")
        return self.members

    def departure(self, node_id: str) -> asyncio.Future[str]:
        """Resolves when that node is declared lost, to the error message for streams that went through it."""
        return self._departures.setdefault(node_id, asyncio.get_running_loop().create_future())

    def missing(self) -> set[str]:
        """The nodes that we have called and that are no longer members."""
        return self._departures.keys() - self.members.keys()

    def declare_missing_lost(self) -> None:
        for node_id in self.missing():
            self._departures.pop(node_id).set_result(_LOST.format(node_id))

    def apply_membership(self, items: Sequence[Item], *, complete: bool) -> None:
        keys = self._keys
        if complete:
            if self._released_members:
                self.released_member_changed.set()
            self.members, self.owners, self._released_members, self.is_loaded = {}, {}, set(), True
        for item in items:
            node_id = item.key.rpartition("/")[2]
            if item.key.startswith(keys.members):
                self._set_member(node_id, Member.model_validate_json(item.value) if item.value else None)
            elif item.key.startswith(keys.owners) and item.value:
                self.owners[node_id] = Owner.model_validate_json(item.value)
            elif item.key.startswith(keys.owners):
                self.owners.pop(node_id, None)
        self.members_changed.set()

    def apply_index(self, items: Sequence[Item], *, complete: bool) -> list[str]:
        """Returns the sandboxes that it may have changed."""
        changed = list(self.owned) if complete else []
        if complete:
            self.owned = {}
        for item in items:
            changed.append(sandbox_id := item.key.rpartition("/")[2])
            if item.value:
                self.owned[sandbox_id] = Owned.model_validate_json(item.value).state
            else:
                self.owned.pop(sandbox_id, None)
        return changed

    def _set_member(self, node_id: str, member: Member | None) -> None:
        if member:
            self.members[node_id] = member
        else:
            self.members.pop(node_id, None)
        if bool(member and member.runs_first_release) != (node_id in self._released_members):
            self._released_members ^= {node_id}
            self.released_member_changed.set()
