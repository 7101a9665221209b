"""A snapshot that is left without a name leaves every node and the store, with no `agentenv gc`."""

import asyncio

import pytest

from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.templates import names
from agentenv_plugins.cluster.session import Session
from tests.orchestration.cluster.members import until

pytestmark = pytest.mark.slow


async def test_one_that_is_deleted_while_another_node_fetches_it_is_not_kept_there(nodes, store, monkeypatch):
    async def take_then_delete(*arguments):
        snapshot = await take(*arguments)
        await keeper.ok("DELETE", "/templates/saved")
        await until(lambda: is_unknown_on(user), "the other node has heard of it")
        return snapshot

    async def is_unknown_on(node):
        return not await node.agent.names.find("saved")

    (keeper, user, _), take = nodes, RemoteSnapshots.take
    await keeper.ok("POST", f"/sandboxes/{(source := await keeper.create())}/snapshots", {"name": "saved"})
    await keeper.ok("DELETE", f"/sandboxes/{source}")
    monkeypatch.setattr(RemoteSnapshots, "take", take_then_delete)
    clone = await user.create(templateID="saved")
    assert list(store.glob("manifests/*"))
    await user.ok("DELETE", f"/sandboxes/{clone}")
    await until(lambda: not list(store.glob("manifests/*")), "the store has no snapshot")


class TestANameWhoseWriteFailed:
    @pytest.fixture(autouse=True)
    def soon(self, monkeypatch):
        monkeypatch.setattr(names, "NAMED_WITHIN_S", 0.2)

    @pytest.fixture
    async def etcd_is_back(self, nodes, monkeypatch):
        """The first node has tried to name a snapshot. Until this event is set, it can write no names."""

        async def rename_if_back(session, changes):
            attempts.append(changes)
            if not is_back.is_set():
                raise UnavailableError("etcd is not answering")
            await rename(session, changes)

        attempts, is_back, rename, node = [], asyncio.Event(), Session.rename, nodes[0]
        monkeypatch.setattr(Session, "rename", rename_if_back)
        source = await node.create()
        assert (await node.call("POST", f"/sandboxes/{source}/snapshots", {"name": "saved"})).status == 503
        await node.ok("DELETE", f"/sandboxes/{source}")
        await until(lambda: len(attempts) > 1, "the node has tried to settle it")
        self.land = lambda: rename(nodes[1].agent.providers.cluster._session, attempts[0])
        return is_back

    async def is_kept(self, node):
        query = "SELECT 1 FROM cached_snapshots WHERE key GLOB 'naming *'"
        return await node.agent.catalog._database.run(lambda db: db.execute(query).fetchone())

    async def test_keeps_its_snapshot_until_etcd_shows_that_it_never_landed(self, nodes, etcd_is_back):
        async def is_dropped():
            return not await self.is_kept(nodes[0])

        assert await self.is_kept(nodes[0])
        etcd_is_back.set()
        await until(is_dropped, "the snapshot is let go")

    async def test_can_be_used_if_it_landed_all_the_same(self, nodes, etcd_is_back):
        await self.land()
        etcd_is_back.set()
        await nodes[2].create(templateID="saved")
        await nodes[0].ok("DELETE", "/templates/saved")
