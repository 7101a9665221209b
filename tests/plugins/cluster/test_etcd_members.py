"""Nobody notices the loss of one member of etcd."""

import asyncio
import time
from contextlib import aclosing

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer as Server

from agentenv_host.plugin.errors import UnavailableError
from agentenv_host.state.ids import new_id
from agentenv_plugins.cluster import etcd as requests
from agentenv_plugins.cluster import leases
from agentenv_plugins.cluster.etcd import Etcd
from agentenv_plugins.cluster.settings import ClusterSettings
from tests.hosts.host import TIMEOUT_SCALE, free_ports
from tests.hosts.services import etcd_cluster_on_loopback

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with etcd_cluster_on_loopback(tmp_path_factory.mktemp("etcd"), guarded=True) as etcd:
        yield etcd


def client_of(settings):
    own = ClusterSettings(url="http://node.invalid", secret="never used at all", **settings)
    client = Etcd(own, TIMEOUT_SCALE, "/agentenv/receipts/node/")
    client.aclose = client.close
    return aclosing(client)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_every_request_is_served_once_while_the_leader_is_lost(etcd, join, fault, caplog):
    async def work(member):
        count = 0
        while not is_over:
            status, body = await member.call("POST", "/sandboxes")
            assert status == 201, body
            await member.cluster.rename({f"{member.id}:1": str(count := count + 1)})
            assert await member.cluster.nodes.swap(member.id, str(count - 1) if count > 1 else None, str(count), None)
            await asyncio.sleep(0.05)
        return count

    leader, others = etcd.leader(), [each for each in etcd.members if each is not etcd.leader()]
    leader.delete_our_keys()
    with pytest.MonkeyPatch.context() as patch:  # so that one node starts on each member
        patch.setattr("random.sample", lambda urls, _: list(urls))
        members = []
        for start in range(3):
            urls = [each.url for each in (leader, *others)]
            own = {"etcd": urls[start:] + urls[:start], "name": "agentenv", "lost_after_s": 20}
            members += await join(etcd.settings | own, 1)
    is_over = False
    working = asyncio.gather(*map(work, members))
    await asyncio.sleep(0.5)
    getattr(leader, fault)()
    await asyncio.to_thread(etcd.leader)
    await asyncio.sleep(3)
    await asyncio.to_thread(leader.start if fault == "kill" else leader.thaw)
    await asyncio.sleep(0.5)
    is_over = True
    counts = await working

    await members[0].cluster.rename({})
    assert members[0].templates == {f"{each.id}:1": str(count) for each, count in zip(members, counts, strict=True)}
    assert sum(len(each.sandboxes) for each in members) == sum(counts)
    assert "out of the cluster" not in caplog.text


@pytest.mark.parametrize("first_arrives", ["at once, and its reply is lost", "after later commits"])
@pytest.mark.parametrize("holds", [True, False])
async def test_a_commit_that_is_sent_twice_takes_effect_once(etcd, first_arrives, holds):
    async def forward(method, body, headers):
        url, tls = (
            f"{etcd.members[0].url}/v3/{method}",
            ClusterSettings.model_construct(**etcd.settings).tls(for_etcd=True),
        )
        async with ClientSession() as http, http.post(url, data=body, headers=headers, ssl=tls) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    async def relay(request):
        token = {name: request.headers[name] for name in ("Authorization",) if name in request.headers}
        call = request.match_info["method"], await request.read(), token
        if not (is_armed and b"request_put" in call[1]) or held:
            return await forward(*call)
        held.append(call)
        if first_arrives.startswith("at once"):
            await forward(*call)
        return web.Response(status=503)

    (app := web.Application()).router.add_post("/v3/{method:.+}", relay)
    key, held, is_armed = f"/agentenv/{new_id()}", [], False
    async with (
        Server(app) as server,
        client_of(etcd.settings | {"etcd": [f"http://127.0.0.1:{server.port}"]}) as client,
    ):
        await client.commit([], [requests.put(key, "old" if holds else "other")])
        is_armed = True
        revision = await client.commit([requests.equal(key, "old")], [requests.put(key, "new")])
        (item,) = await client.get(key)
        assert (item.value, revision) == ((b"new", item.revision) if holds else (b"other", None))

        await client.commit([], [requests.put(key, "old")])
        await forward(*held[0])
        assert (await client.get(key))[0].value == b"old"


async def test_a_commit_may_be_larger_than_etcds_limit_and_follow_a_clock_that_went_back(etcd, monkeypatch):
    folder = f"/agentenv/{new_id()}/"
    for value in ("first", "second"):
        async with client_of(etcd.settings) as client:
            assert await client.commit([], [requests.put(f"{folder}{number}", value) for number in range(300)])
            assert [item.value.decode() async for item in client.scan(requests.under(folder))] == [value] * 300
        monkeypatch.setattr(time, "time_ns", lambda: 5)


async def test_a_lease_is_revoked_after_its_deadline_whatever_etcd_thinks_is_left(etcd, monkeypatch):
    folder, now = f"/agentenv/{new_id()}/", time.time()
    async with client_of(etcd.settings) as client:
        shared = leases.SharedLeases(client, f"{folder}leases/")
        for kept_s in (1000, 9000):
            await client.commit([], [requests.put(f"{folder}{kept_s}", "", await shared.lease_for(kept_s))])
        monkeypatch.setattr(leases.time, "time", lambda: now + 5000)
        await asyncio.gather(shared.revoke_overdue(), shared.revoke_overdue())
        assert list(map(bool, await client.get(f"{folder}1000", f"{folder}9000"))) == [False, True]


async def test_members_that_all_refuse_connections_are_not_waited_for():
    async with client_of({"etcd": [f"http://127.0.0.1:{port}" for port in free_ports(2)], "timeout_s": 3600}) as client:
        with pytest.raises(UnavailableError, match="is not answering"):
            await client.get("key")
