"""This node's cache of the watched etcd keys: the members, and the routing table. No I/O."""

import asyncio
import functools
from collections.abc import Iterable
from typing import NamedTuple

from agentenv_host.plugin.errors import UnavailableError
from agentenv_plugins.cluster.etcd import Item
from agentenv_plugins.cluster.schema import Entry, Keys, Member, State

_LOST = "the sandbox was killed or reached its end of life [reason=node_lost host_fault=true]: its node {} was lost"


class Location(NamedTuple):
    node: str
    state: State


_shared = functools.lru_cache(maxsize=1 << 16)(Location)
"""Interned, so that a sandbox costs the table little more than its id."""


class Changes(NamedTuple):
    sandbox_ids: list[str]
    templates: dict[str, str | None]


class View:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.members: dict[str, Member] = {}
        self.routes: dict[str, Location] = {}
        self.is_loaded = False
        self.members_changed = asyncio.Event()
        self._departures: dict[str, asyncio.Future[str]] = {}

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

    def replace(self, other: "View") -> None:
        self.members, self.routes, self.is_loaded = other.members, other.routes, True
        self.members_changed.set()

    def apply(self, items: Iterable[Item]) -> Changes:
        keys, changes = self._keys, Changes([], {})
        for item in items:
            if item.key.startswith(keys.entries):
                changes.sandbox_ids.append(sandbox_id := item.key.removeprefix(keys.entries))
                if item.value:
                    entry = Entry.model_validate_json(item.value)
                    self.routes[sandbox_id] = _shared(entry.node, entry.state)
                else:
                    self.routes.pop(sandbox_id, None)
            elif item.key.startswith(keys.templates):
                changes.templates[item.key.removeprefix(keys.templates)] = item.value.decode() if item.value else None
            elif item.key.startswith(keys.members):
                if item.value:
                    member = Member.model_validate_json(item.value)
                    self.members[member.id] = member
                else:
                    self.members.pop(item.key.removeprefix(keys.members), None)
                self.members_changed.set()
        return changes
