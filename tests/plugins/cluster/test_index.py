"""A node is told only of its own sandboxes, and finds the others' when it is asked for them."""

import asyncio
import json
import re
import time
from contextlib import aclosing

import httpx
import pytest

from agentenv_host.plugin.cluster import Parcel, Resident
from agentenv_host.state.ids import new_id
from agentenv_plugins.cluster import etcd as requests
from agentenv_plugins.cluster.etcd import Etcd
from agentenv_plugins.cluster.schema import Entry, Keys, StoredParcel
from agentenv_plugins.cluster.session import Session
from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.services import etcd_on_loopback
from tests.plugins.cluster.conftest import until

pytestmark = pytest.mark.slow

RELEASED = "0000aaaa"


@pytest.fixture
def etcd(tmp_path):
    with etcd_on_loopback(tmp_path) as etcd:
        etcd.settings |= {"lost_after_s": round(2 * TIMEOUT_SCALE)}
        yield etcd


def events_sent(etcd):
    text = httpx.get(f"{etcd.url}/metrics", trust_env=False).text
    return int(re.findall(r"^etcd_debugging_mvcc_events_total (\d+)", text, re.M)[0])


async def create_on(member):
    sandbox_id = new_id()
    member.sandboxes[sandbox_id] = sandbox = Resident(sandbox_id, "base", time.time(), "running", False)
    await member.cluster.admit([sandbox])
    return sandbox_id


async def store(member, sandbox_id):
    member.change(sandbox_id, state="paused")
    await until(lambda: member.cluster.is_offered(sandbox_id))


async def owner_of(member, sandbox_id):
    status, body = await member.call("GET", f"/sandboxes/{sandbox_id}")
    return body["clientID"] if status == 200 else status


class FirstRelease:
    """Writes to etcd what a node of that release would."""

    def __init__(self, settings):
        self.client, self.keys = Etcd(settings, TIMEOUT_SCALE, "/tests/"), Keys(settings.name)
        self.aclose = self.client.close

    async def join(self):
        member = {"format": 1, "id": RELEASED, "url": "http://node.invalid", "platform": "", "drained": True}
        await self.client.commit([], [requests.put(self.keys.members + RELEASED, json.dumps(member | {"labels": {}}))])

    async def die(self):
        await self.client.commit([], [requests.delete(self.keys.members + RELEASED)])

    async def own(self, sandbox_id, state):
        entry = Entry(node=RELEASED, state=state, template="base", started_at=0)
        parcel = Parcel(json.dumps(vars(Resident(sandbox_id, "base", 0, "paused", True))), (), "model")
        values = {self.keys.entries: entry, self.keys.parcels: StoredParcel(parcel=parcel)}
        await self.client.commit([], [requests.put(at + sandbox_id, it.model_dump_json()) for at, it in values.items()])
        return sandbox_id


async def test_a_change_of_a_sandbox_is_one_event_however_many_nodes_there_are(etcd, join):
    members = await join(etcd.settings, 6)
    await members[0].cluster.rename({})
    await asyncio.sleep(0.5)
    before = events_sent(etcd)
    ids = [await create_on(members[0]) for _ in range(20)]
    for member in members:
        assert {await owner_of(member, each) for each in ids} == {members[0].id}
    await until(lambda: events_sent(etcd) >= before + 20)
    assert events_sent(etcd) == before + 20


async def test_a_move_is_followed_and_so_is_the_death_of_the_old_node(etcd, join):
    old, new, asker = await join(etcd.settings, 3)
    sandbox_id = await create_on(old)
    assert await owner_of(asker, sandbox_id) == old.id
    old.drained = asker.drained = True
    await until(lambda: asker.cluster._session.view.members[old.id].drained, "the asker no longer trusts its memory")
    await store(old, sandbox_id)
    assert (await old.call("POST", f"/sandboxes/{sandbox_id}/resume"))[0] == 201
    assert await owner_of(asker, sandbox_id) == new.id
    await until(lambda: not old.sandboxes)
    await old.agent.aclose()
    assert await owner_of(asker, sandbox_id) == new.id
    await until(lambda: old.id not in asker.cluster.nodes.ids(), "a lost node with nothing is forgotten")


async def test_without_etcd_a_node_finds_a_sandbox_that_it_has_never_heard_of(etcd, join):
    owner, asker, _ = await join(etcd.settings, 3)
    sandbox_id = await create_on(owner)
    etcd.kill()
    assert [await owner_of(asker, each) for each in (sandbox_id, new_id())] == [owner.id, 503]


async def test_a_watch_whose_history_was_compacted_starts_again(etcd, join):
    (member,) = await join(etcd.settings | {"lost_after_s": 60}, 1)
    async with aclosing(FirstRelease(member.settings)) as other:
        await other.own(new_id(), "paused")
        etcd.call("kv/compaction", revision=await other.client.commit([], []), physical=True)
        etcd.kill()
        etcd.start()  # which blocks the loop, so that the node sees only a broken watch
        await member.cluster.rename({"a:1": "text"})
    assert member.templates == {"a:1": "text"}


async def test_nothing_starts_while_etcd_is_at_its_quota(etcd, join):
    (member,) = await join(etcd.settings | {"lost_after_s": 60}, 1)
    member_id = etcd.call("maintenance/status")["header"]["member_id"]
    etcd.call("maintenance/alarm", action="ACTIVATE", memberID=member_id, alarm="NOSPACE")
    status, body = await member.call("POST", "/sandboxes")
    assert (status, "database space exceeded" in body["message"]) == (503, True)


async def test_an_etcd_that_is_emptied_takes_no_template_with_it_whichever_watch_hears_first(etcd, join, monkeypatch):
    async def late(session, items, *, complete):
        await asyncio.sleep(0.3)
        await apply(session, items, complete=complete)

    apply = Session._apply_membership
    monkeypatch.setattr(Session, "_apply_membership", late)
    (member,) = await join(etcd.settings, 1)
    await member.cluster.rename({"a:1": "text"})
    async with aclosing(FirstRelease(member.settings)) as other:
        await other.client.commit([], [requests.delete_all(requests.under(f"/{member.settings.name}/"))])
        while not any(await other.client.get(other.keys.members + member.id)):
            await asyncio.sleep(0.05)
        assert any(await other.client.get(f"{other.keys.templates}a:1"))


async def test_a_node_hears_of_what_the_first_release_takes_only_while_one_is_a_member(etcd, join):
    (member,) = await join(etcd.settings, 1)
    async with aclosing(FirstRelease(member.settings)) as released:
        await store(member, early := await create_on(member))
        await store(member, late := await create_on(member))
        await released.join()
        await released.own(early, "paused")
        await until(lambda: early not in member.sandboxes)
        await released.own(late, "paused")
        await until(lambda: not member.sandboxes)

        await released.die()
        await until(lambda: member.cluster.nodes.is_lost(RELEASED))
        await asyncio.sleep(2)
        before = events_sent(etcd)
        await released.own(new_id(), "paused")
        await member.cluster.rename({})
        assert events_sent(etcd) == before + 1
        assert [
            item.key async for item in released.client.scan(requests.under(released.keys.index_of(member.id)))
        ] == []


@pytest.mark.parametrize("dies", ["as a member", "before the upgrade"])
async def test_a_lost_node_of_the_first_release_is_failed_over(etcd, join, dies):
    (member,) = await join(etcd.settings, 1)
    async with aclosing(FirstRelease(member.settings)) as released:
        if dies == "as a member":
            await released.join()
        running, stored, paused = [await released.own(new_id(), state) for state in ("running", "stored", "paused")]
        if dies == "as a member":
            await asyncio.sleep(1.5)
            await released.die()
        else:  # an upgraded node has joined before, and has no index yet
            await released.client.commit([], [requests.delete(released.keys.owners + member.id)])
            await member.cluster.leave()
            await member.cluster.join(member)
    await until(lambda: stored in member.sandboxes and running in member.endings)
    assert (await owner_of(member, paused), member.cluster.nodes.ids()) == (503, [member.id, RELEASED])
