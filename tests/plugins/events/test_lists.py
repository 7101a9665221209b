"""Listing and expiring events, on one node and on several."""

import asyncio
import logging
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from agentenv_plugins.events import event_table, outbox
from agentenv_plugins.events.event_routes import BODIES_PATH, POSITIONS_PATH
from tests.hosts.webhooks import PREFIX, SECRET, registration

KEY = "k" * 32


async def listed(node, query="", path="/events/sandboxes", team="red"):
    reply = await node.api("GET", f"{path}?{query}", team=team)
    assert reply.status == 200, reply.text
    return [event["sandboxId"] for event in reply.body]


async def paged(node, query):
    found, token = [], ""
    while token is not None:
        reply = await node.api("GET", f"/events/sandboxes?{query}&nextToken={token}")
        found, token = found + [event["sandboxId"] for event in reply.body], reply.headers.get("X-Next-Token")
    return found


async def test_a_list_is_ordered_filtered_and_paged(node):
    ids = [str(number) for number in range(30)]
    for sandbox_id, kind in zip(ids, ["created", "paused", "resumed"] * 10, strict=True):
        await node.happen(sandbox_id, kind=kind)
    await node.restart()
    assert await listed(node) == ids[:-11:-1]
    assert await listed(node, "orderAsc=true&offset=5&limit=3") == ids[5:8]
    assert await listed(node, f"types={PREFIX}paused&types={PREFIX}resumed&limit=3") == ["29", "28", "26"]
    assert (await paged(node, "limit=7"), await paged(node, "orderAsc=true")) == (ids[::-1], ids)
    assert await listed(node, path="/events/sandboxes/4") == ["4"]
    assert await listed(node, f"types={PREFIX}killed", "/events/sandboxes/4") == []
    (event,) = (await node.api("GET", "/events/sandboxes/4")).body
    assert event.keys() == {"id", "version", "type", "timestamp", "eventData"} | {
        f"sandbox{name}Id" for name in ("", "Execution", "Template", "Build", "Team")
    }
    for query in ("limit=101", "limit=0", "offset=-1", "offset=10001", "types=killed", "type=x", "nextToken=x"):
        assert (await node.api("GET", f"/events/sandboxes?{query}")).status == 400, query


async def test_a_team_sees_only_its_own_and_the_administrator_any_sandboxs(node):
    await node.happen("reds")
    await node.happen("blues", team="blue")
    assert [await listed(node, team=team) for team in ("red", "blue", "default")] == [["reds"], ["blues"], []]
    for sandbox_id in ("reds", "absent"):
        assert (await node.api("GET", f"/events/sandboxes/{sandbox_id}", team="blue")).status == 404
    assert await listed(node, path="/events/sandboxes/reds", team="default") == ["reds"]
    positions = (await node.api("POST", POSITIONS_PATH, {"limit": 10})).body
    assert (await node.api("POST", POSITIONS_PATH, {"limit": 10, "sandboxId": "reds"}, "blue")).body == []
    bodies = [(await node.api("POST", BODIES_PATH, {"positions": positions}, team)).body for team in ("red", "blue")]
    assert list(map(len, bodies)) == [1, 0]


async def test_a_page_takes_no_more_work_among_many_events_than_among_few(node):
    async def steps():
        counted = []
        await node.database.run(lambda db: db.set_progress_handler(lambda: counted.append(1), 1))
        for query in ("", "orderAsc=true", f"types={PREFIX}paused", f"types={PREFIX}killed"):
            for path, team in (("", "red"), ("", "blue"), ("/one", "red"), ("/one", "default")):
                await listed(node, query, f"/events/sandboxes{path}", team)
        await node.database.run(lambda db: db.set_progress_handler(None, 1))
        return len(counted)

    await node.happen("one", kind="paused")
    await node.happen(*["one", "other"] * 20)
    among_few = await steps()
    await node.happen(*["one", "other"] * 2000)
    assert await steps() < 1.2 * among_few


async def test_old_events_expire_and_a_busy_team_pushes_out_only_its_own(node, receiver, monkeypatch, caplog):
    async def expire():
        await event_table.EventTable(SimpleNamespace(settings=lambda _: node.settings), node.database).expire()
        query = "SELECT team, bytes, (SELECT total(length(body)) FROM events WHERE team = e.team) FROM event_bytes AS e"
        rows = await node.database.run(lambda db: db.execute(query).fetchall())
        assert [counted for _, counted, _ in rows] == [real for *_, real in rows]
        return {team: counted for team, counted, _ in rows}

    caplog.set_level(logging.WARNING)
    await node.restart(max_mib=1)
    receiver.answer = lambda _: web.Response(status=503)
    webhook = (await node.api("POST", "/events/webhooks", registration(receiver.url))).body
    await node.happen("quiet", team="blue")
    await node.happen(*map(str, range(2000)), metadata={"padding": "x" * 1000})
    assert (1 << 20) - 2000 < (await expire())["red"] <= 1 << 20
    assert (await listed(node, "limit=1"), await listed(node, team="blue")) == (["1999"], ["quiet"])
    assert f"expired before they could be delivered to webhook {webhook['id']}" in caplog.text

    for days, is_left in ((6.9, True), (7.1, False)):
        monkeypatch.setattr(event_table, "time", SimpleNamespace(time=lambda days=days: time.time() + days * 86400))
        assert [bool(size) for size in (await expire()).values()] == [is_left] * 2
    assert (await node.api("GET", "/events/backlog")).body[0]["pending"] == 0


class Store(dict):
    def put(self, key, chunks):
        self[key] = b"".join(chunks)

    def keys(self, folder):
        return [key for key in list(self) if key.startswith(f"{folder}/")]

    def delete(self, key):
        self.pop(key, None)

    def __bool__(self):
        return True


@pytest.fixture
def store():
    return Store()


@pytest.fixture
async def nodes(make_node, store):
    return [await make_node(name, store, key=KEY) for name in "abc"]


async def test_a_list_covers_all_nodes_even_where_their_events_tie(nodes, monkeypatch):
    now, ids = time.time(), []
    for number in range(8):
        monkeypatch.setattr(outbox, "time", SimpleNamespace(time=lambda number=number: now + number))
        for node in nodes:
            ids.append(f"{node.me}{number}")
            await node.happen(ids[-1])
    await nodes[2].happen("blues", team="blue")
    for node in nodes:
        assert (await paged(node, "limit=4"), await paged(node, "limit=5&orderAsc=true")) == (ids[::-1], ids)
        assert await listed(node, "offset=10&limit=4&orderAsc=true") == ids[10:14]
        assert await listed(node, path="/events/sandboxes/b3") == ["b3"]

    nodes[2].is_down = True
    assert (await nodes[0].api("GET", "/events/sandboxes")).status == 503
    nodes[2].is_given_up = True
    assert await listed(nodes[0], "limit=3") == ["b7", "a7", "b6"]


async def test_a_webhook_gets_the_events_of_all_nodes_even_of_one_that_missed_it(nodes, store, receiver, until):
    a, b, c = nodes
    await c.happen("before")
    c.is_down = True
    made = (await a.api("POST", "/events/webhooks", registration(receiver.url))).body
    await asyncio.gather(*(node.happen(node.me) for node in nodes))
    await until(lambda: len(receiver.requests) == 2)
    c.is_down = False
    await c.restart(store, key=KEY)
    await until(lambda: len(receiver.requests) == 3)
    assert sorted(receiver.sandbox_ids()) == ["a", "b", "c"]
    (sealed,) = store.values()
    assert SECRET.encode() not in sealed

    receiver.answer = lambda _: web.Response(status=503)
    await asyncio.gather(b.happen("owed"), c.happen("owed"))
    await until(lambda: len(receiver.requests) >= 5)
    assert [each["pending"] for each in (await a.api("GET", "/events/backlog")).body] == [2]
    assert (await b.api("DELETE", f"/events/webhooks/{made['id']}")).status == 200
    assert (store, [node.outbox._webhooks.senders("red") for node in nodes]) == ({}, [[]] * 3)


async def test_a_host_that_joins_shares_its_webhooks_and_needs_the_clusters_key(nodes, make_node, store, receiver):
    alone = await make_node("d")
    made = (await alone.api("POST", "/events/webhooks", registration(receiver.url))).body
    await alone.restart(store, key=KEY)
    assert [(await each.api("GET", "/events/webhooks")).body for each in (alone, nodes[0])] == [[made]] * 2
    for key in (None, "x" * 32):
        await alone.restart(store, key=key)
        reply = await alone.api("POST", "/events/webhooks", registration(receiver.url))
        assert (reply.status, "events.key" in reply.text) == (409, True)
        assert "node d" in (await nodes[0].api("GET", "/events/backlog")).text
