"""Nodes agree on keys and on a team's use, with a dictionary in the place of etcd."""

import asyncio
from types import SimpleNamespace

import pytest

from agentenv_host.plugin.access import Usage
from agentenv_host.plugin.errors import CapacityError, DamagedError, UnavailableError
from agentenv_host.plugin.manifest import Size
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.sandboxes.quotas import Quotas as CoreQuotas
from agentenv_plugins.teams.key_store import FILE, KeyStore
from agentenv_plugins.teams.keys import digest_of, new_key
from agentenv_plugins.teams.ledger import ClusterLedger
from agentenv_plugins.teams.quotas import Quotas
from agentenv_plugins.teams.settings import TeamSettings


class Link(Nodes):
    def __init__(self, name, shared, lost=()):
        self.me, self.shared, self.lost, self.is_cut = name, shared, lost, False

    def is_lost(self, node_id):
        return node_id in self.lost

    async def read(self, name):
        if self.is_cut:
            raise UnavailableError("etcd is out of reach")
        value = self.shared.get(name)
        await asyncio.sleep(0)
        return value

    async def swap(self, name, old, new, kept_s):
        if swapped := self.shared.get(name) == old:
            self.shared[name] = new
        await asyncio.sleep(0)
        return swapped


async def store_in(folder, link):
    folder.mkdir(exist_ok=True)
    await (store := KeyStore(folder, link)).load()
    return store


async def add_key(store):
    secret, key = new_key("red", "", None)
    await store.put(digest_of(secret), key)
    return secret


async def test_keys_made_at_once_on_two_nodes_work_at_once_on_both(tmp_path):
    shared = {}
    a, b = [await store_in(tmp_path / name, Link(name, shared)) for name in "ab"]
    secrets = await asyncio.gather(*map(add_key, (a, b, a, b)))
    assert [(await store.find(secret)).team for store in (a, b) for secret in secrets] == ["red"] * 8


async def test_a_node_that_was_away_brings_its_keys_but_none_that_was_revoked(tmp_path):
    shared = {}
    a, b = [await store_in(tmp_path / name, Link(name, shared)) for name in "ab"]
    key = await b.find(revoked := await add_key(a))
    await a.put(digest_of(revoked), key.model_copy(update={"revoked_at": 1.0}))
    alone = await store_in(tmp_path / "b", None)
    await alone.put(digest_of(revoked), key.model_copy(update={"name": "later", "changed_at": key.changed_at + 9}))
    own = await add_key(alone)
    await (back := await store_in(tmp_path / "b", Link("b", shared))).refresh()
    for store in (a, back):
        assert [(await store.find(secret)).status() for secret in (own, revoked)] == ["active", "revoked"]


async def test_without_etcd_a_restarted_node_knows_its_keys_and_makes_none(tmp_path):
    secret = await add_key(await store_in(tmp_path, link := Link("a", {})))
    link.is_cut = True
    store = await store_in(tmp_path, link)
    with pytest.raises(UnavailableError):
        await add_key(store)
    assert ((await store.find(secret)).status(), await store.find("e2b_other"), len(store.keys)) == ("active", None, 1)


async def test_a_damaged_file_of_keys_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / FILE).write_text('{"keys": {"a"')
    with pytest.raises(DamagedError, match="restore it"):
        await store_in(tmp_path, None)


async def test_a_quota_is_for_the_whole_cluster_and_a_lost_node_uses_none_of_it():
    def node(name):
        core = CoreQuotas(lambda: running[name])
        core.policies = [Quotas(host, Usage(core.running, dict, None), ClusterLedger(Link(name, shared, lost)))]
        return core

    async def start(name):
        try:
            async with nodes[name].starting(sandbox_id := object(), "red", size, is_new=True):
                await asyncio.sleep(0)
                running[name].append(SimpleNamespace(id=sandbox_id, team="red", size=size))
        except CapacityError:
            return False
        return True

    host = SimpleNamespace(settings=lambda _: TeamSettings(quotas={"red": {"sandboxes": 5}}))
    shared, lost, running, size = {}, set(), {"a": [], "b": []}, Size(cpu_count=1, memory_mib=128)
    nodes = {name: node(name) for name in running}
    assert sum(await asyncio.gather(*map(start, "ab" * 10))) == 5
    running["a"].pop()
    await nodes["a"].policies[0].share_changes([])
    assert [await start("b") for _ in range(2)] == [True, False]
    lost.add("b")
    assert await start("a")
