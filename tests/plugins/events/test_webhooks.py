"""Webhooks' routes, and their deliveries to receivers on loopback."""

import asyncio
import json
import logging
import socket
import threading

import pytest
from aiohttp import web

from agentenv_plugins.events import sender
from tests.hosts.webhooks import PREFIX, SECRET, is_signed, registration
from tests.images.certificates import Authority

PATH = "/events/webhooks"


async def register(node, url, *kinds, team="red", **fields):
    reply = await node.api("POST", PATH, registration(url, *kinds, **fields), team)
    assert reply.status == 201, reply.text
    return f"{PATH}/{reply.body['id']}"


async def failure_of(node):
    return (await node.api("GET", "/events/backlog")).body[0]["lastFailure"]


async def is_idle(node):
    return not any(each["pending"] for each in (await node.api("GET", "/events/backlog")).body)


@pytest.fixture
def names(monkeypatch):
    """From a name to its addresses, or to a function that gives them. No name server is asked."""
    real, table = socket.getaddrinfo, {}

    def look_up(host, port, *arguments, **options):
        if host not in table:
            return real(host, port, *arguments[:3], **options | {"flags": socket.AI_NUMERICHOST})
        addresses = table[host]() if callable(table[host]) else table[host]
        return [found for each in addresses for found in real(each, port, type=socket.SOCK_STREAM)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return table


async def test_a_delivery_is_signed_and_each_try_has_its_own_id(node, receiver, until, monkeypatch):
    monkeypatch.setattr(sender, "OUTAGE_WAITS_S", (0,))
    statuses = iter([503, 200])
    receiver.answer = lambda _: web.Response(status=next(statuses), headers={"Set-Cookie": "a=b"})
    path = await register(node, receiver.url + "hook")
    await node.happen("one", metadata={"text": 'é\n"'})
    await until(lambda: is_idle(node))

    first, second = receiver.requests
    assert all(is_signed(each.headers, each.body) for each in receiver.requests)
    assert (first.body, first.path, second.headers.get("Cookie")) == (second.body, "/hook", None)
    assert first.headers["e2b-delivery-id"] != second.headers["e2b-delivery-id"]
    assert (first.headers["e2b-webhook-id"], first.headers["Content-Type"]) == (path[-36:], "application/json")
    event = json.loads(first.body)
    assert event.keys() == {"id", "version", "type", "timestamp", "event_data"} | {
        f"sandbox_{name}id" for name in ("", "execution_", "template_", "build_", "team_")
    }
    assert (event["version"], event["sandbox_team_id"]) == ("v2", "red")
    assert event["event_data"] == {"sandbox_metadata": {"text": 'é\n"'}}


async def test_it_gets_its_teams_events_of_its_types_while_it_is_enabled(node, receiver, until):
    async def change(**fields):
        await until(lambda: is_idle(node))
        assert (await node.api("PATCH", path, fields)).status == 200

    await node.happen("before it was made")
    path = await register(node, receiver.url, "created")
    await node.happen("first")
    await node.happen("another team's", team="blue")
    await until(lambda: is_idle(node))
    await node.happen("of another type", kind="paused")
    await change(events=[PREFIX + "paused"])
    await node.happen("second", kind="paused")
    await change(enabled=False)
    await node.happen("while it is disabled", kind="paused")
    await change(enabled=True, signatureSecret="another")
    await node.restart()
    await node.happen("third", kind="paused")
    await until(lambda: is_idle(node))
    assert receiver.sandbox_ids() == ["first", "second", "third"]
    assert is_signed(receiver.requests[-1].headers, receiver.requests[-1].body, "another")


async def test_a_webhook_is_described_changed_and_deleted_by_its_own_team_alone(node, receiver):
    made = (await node.api("POST", PATH, registration(receiver.url, "killed", "killed"))).body
    expected = {"teamId": "red", "name": "tests", "url": receiver.url, "events": [PREFIX + "killed"], "enabled": True}
    assert made == expected | {"id": made["id"], "createdAt": made["createdAt"]}
    path = f"{PATH}/{made['id']}"
    for method in ("GET", "PATCH", "DELETE"):
        assert (await node.api(method, path, {"name": "stolen"}, team="blue")).status == 404
    assert [(await node.api("GET", each, team="blue")).body for each in (PATH, "/events/backlog")] == [[], []]

    assert [(await node.api("GET", each)).body for each in (path, PATH)] == [made, [made]]
    assert (await node.api("PATCH", path, {"name": "new"})).body == made | {"name": "new"}
    assert [(await node.api(method, path)).status for method in ("DELETE", "GET", "DELETE")] == [200, 404, 404]


async def test_bad_fields_and_one_webhook_too_many_are_refused(node, receiver, names):
    await node.restart(max_webhooks=1)
    urls = "ftp://127.0.0.1/", "http://", "http://[", "127.0.0.1", "http://127.0.0.1:0", "http://127.0.0.1/\r\nA: b"
    bad = [{"url": url} for url in (*urls, "http://absent.invalid/", f"http://{'a' * 70}.invalid/")]
    bad += [{"events": []}, {"events": ["created"]}, {"signatureSecret": ""}, {"name": ""}]
    for fields in bad:
        assert (await node.api("POST", PATH, registration(receiver.url) | fields)).status == 400, fields
    path = await register(node, receiver.url)
    for fields in [*bad, {"enable": False}]:
        assert (await node.api("PATCH", path, fields)).status == 400, fields
    assert (await node.api("POST", PATH, registration(receiver.url))).status == 409
    await register(node, receiver.url, team="blue")


async def test_the_secret_is_in_no_reply_and_no_log(node, receiver, until, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.answer = lambda _: web.Response(status=400, text=SECRET, reason=SECRET)
    path = await register(node, receiver.url)
    await node.happen("one")
    await until(lambda: failure_of(node))
    replies = [await node.api("GET", each) for each in (PATH, path, "/events/backlog", "/events/sandboxes")]
    replies += [await node.api("PATCH", path, {"signatureSecret": each}) for each in (SECRET, SECRET * 100, [SECRET])]
    replies.append(await node.api("POST", PATH, registration(receiver.url)))
    assert "is failing: it answered 400" in caplog.text
    assert SECRET not in caplog.text + "".join(reply.text for reply in replies)


async def test_the_host_is_refused_at_registration_however_it_is_spelt(node, receiver, names):
    path = await register(node, receiver.url)
    await node.restart(allowed_ranges=["127.0.0.9/32"])
    names["partly.invalid"] = ["127.0.0.9", "127.0.0.1"]
    hosts = "127.0.0.1", "[::1]", "[::ffff:127.0.0.1]", "127.1", "2130706433", "0x7f000001", "partly.invalid"
    for url in (f"http://{host}:{receiver.port}/" for host in (*hosts, "127.0.0.9@127.0.0.1")):
        for reply in (await node.api("POST", PATH, registration(url)), await node.api("PATCH", path, {"url": url})):
            assert (reply.status, "events.allowed_ranges" in reply.text) == (400, True), url


@pytest.mark.parametrize("later", [["127.0.0.2"], ["::ffff:127.0.0.2"], ["127.0.0.2", "::ffff:127.0.0.2"]])
async def test_a_name_that_later_leads_to_a_closed_address_is_not_dialled(node, make_receiver, names, until, later):
    closed, names["hook.invalid"] = await make_receiver("127.0.0.2"), ["127.0.0.1"]
    await register(node, f"http://hook.invalid:{closed.port}/")
    names["hook.invalid"] = later
    await node.happen("one")
    assert "leads to the host or to a private address" in await until(lambda: failure_of(node))
    assert closed.requests == []

    await node.restart(allowed_ranges=["127.0.0.2/32"])
    await until(lambda: closed.requests)


async def test_an_address_that_the_operator_no_longer_allows_is_not_dialled(node, receiver, until):
    await register(node, receiver.url)
    await node.restart(allowed_ranges=[])
    await node.happen("one")
    assert "leads to the host" in await until(lambda: failure_of(node))
    assert receiver.requests == []


async def test_no_redirect_is_followed_and_no_proxy_is_used(node, receiver, make_receiver, until, monkeypatch):
    elsewhere = await make_receiver()
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.setenv("no_proxy", "")
    receiver.answer = lambda _: web.Response(status=307, headers={"Location": elsewhere.url})
    await register(node, receiver.url)
    await node.happen("one")
    assert (await until(lambda: failure_of(node)), elsewhere.requests) == ("it answered 307", [])


async def test_a_certificate_is_checked(node, make_receiver, until, tmp_path):
    receiver = await make_receiver(ssl=Authority(tmp_path / "authority").server_context("hook", "127.0.0.1"))
    await register(node, receiver.url)
    await node.happen("one")
    assert (await until(lambda: failure_of(node)), receiver.requests) == ("its certificate is not trusted", [])


async def test_receivers_and_name_servers_that_hang_hold_up_no_other_webhook(node, make_receiver, names, until):
    quick, slow, released = await make_receiver(), await make_receiver(), threading.Event()

    async def hang(_):
        await until(released.is_set)
        return web.Response()

    slow.answer = hang
    await node.restart(max_webhooks=50)
    await register(node, slow.url)
    for name in (f"slow{number}.invalid" for number in range(40)):  # more than the event loop has threads
        names[name] = ["127.0.0.1"]
        await register(node, f"http://{name}:{slow.port}/", "paused")
        names[name] = lambda: released.wait() and ["127.0.0.1"]
    names["quick.invalid"] = ["127.0.0.1"]
    await register(node, f"http://quick.invalid:{quick.port}/")
    try:
        await node.happen(*map(str, range(20)), kind="paused")
        await until(lambda: len(quick.requests) == 20 and len(slow.requests) == sender.PARALLEL)
        assert await asyncio.to_thread(len, slow.requests) == sender.PARALLEL
    finally:
        await node.stop()
        released.set()
