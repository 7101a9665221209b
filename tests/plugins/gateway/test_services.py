"""What a named service gets from a guest, and what the guest gets back."""

import asyncio
import random

import pytest

from agentenv_host.plugin.callers import Caller, acting_as
from agentenv_host.plugin.errors import ConflictError, DeniedError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_plugins.gateway.requests import RequestParser
from agentenv_plugins.gateway.settings import GatewaySettings
from tests.plugins.gateway.peers import OK, Recording, exchange, get

NAME = "model.internal"
FORGED = get("Agentenv-Sandbox-Id: other")
POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
WEBSOCKET = get("Connection: Upgrade", "Upgrade: websocket")


@pytest.fixture
def connect(start_node, listen):
    async def connect(handler, **settings):
        service = {"url": f"http://localhost:{await listen(handler)}", "headers": {"X-Key": "the operator's"}}
        connect.node = await start_node(services={"Model": service}, **settings)
        await connect.node.set_network({}, "MODEL.internal.")
        return await connect.node.dial(NAME)

    return connect


async def test_a_service_learns_the_team_and_may_be_for_some_teams_only(start_node, listen):
    service = {"url": f"http://localhost:{await listen(server := Recording())}", "teams": ["red"]}
    node = await start_node(services={"model": service})
    with acting_as(Caller("blue")), pytest.raises(DeniedError, match="blue may not use"):
        await node.set_network({}, NAME)
    with acting_as(Caller("red")):
        await node.set_network({}, NAME)
    await exchange(await node.dial(NAME), get("Agentenv-Team: blue"))
    assert server.values("team") == [["red"]]


async def test_no_spelling_or_framing_lets_a_guest_set_the_hosts_headers(connect):
    guest = await connect(server := Recording())
    spellings = "Agentenv-Sandbox-Id: a", "AGENTENV-SANDBOX-ID: b", "agentenv_sandbox_id: c", "Agentenv.Sandbox.Id: d"
    requests = {
        get(*spellings, "x_key: mine", "Connection: Agentenv-Sandbox-Id, X-Key", "Transfer_Encoding: chunked"): b"",
        POST + b"Content-Length: %d\r\n\r\n%b" % (len(FORGED), FORGED): FORGED,
        POST + b"Transfer-Encoding: Chunked\r\n\r\n2;x=y\r\nab\r\n0\r\nAgentenv-Sandbox-Id: e\r\n\r\n": b"ab",
        POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 3\r\n\r\nabc": b"abc",
        get("Connection: Upgrade", "Upgrade: h2c", "X-Forwarded-For: 127.0.0.1"): b"",
        FORGED: b"",
    }
    guest[1].write(b"".join(requests))
    assert await guest[0].readexactly(len(OK) * len(requests)) == OK * len(requests)
    assert (server.bodies, server.connections) == (list(requests.values()), len(requests))
    assert server.values("sandbox") == [["me"]] * len(requests)
    assert "operator" not in connect.node.host.tables["gateway"].model_dump_json(), "`agentenv config` would print it"
    assert server.values("key") == [["the operator's"]] * len(requests)
    assert not any(any(server.values(part)) for part in ("upgrade", "forwarded", "_"))


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (get("A: b\nAgentenv-Sandbox-Id: other"), 400),
        (get("A: b\rAgentenv-Sandbox-Id: other"), 400),
        (get("A: b", " Agentenv-Sandbox-Id: other"), 400),
        (get("Agentenv-Sandbox-Id : other"), 400),
        (get("Host: other"), 400),
        (b"GET http://other/ HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"TRACE / HTTP/1.1\r\nHost: x\r\n\r\n", 405),
        (b"CONNECT other:80 HTTP/1.1\r\n\r\n", 405),
        (get(*["A: b"] * 200), 431),
        (POST + b"A: " + b"b" * 200_000, 431),
    ],
    ids=lambda value: repr(value)[-40:],
)
async def test_an_ambiguous_or_oversized_request_is_refused_and_never_sent_on(connect, request_, status):
    head, _ = await exchange(await connect(server := Recording()), request_)
    assert (int(head.split()[1]), server.connections) == (status, 0)


def test_requests_parse_alike_however_they_are_split():
    stream = (
        get() + POST + b"Upgrade: h2c\r\nConnection: upgrade\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    )
    stream += POST + b"Content-Length: 2\r\n\r\nbc" + WEBSOCKET

    def parsed(cuts):
        parser = RequestParser()
        for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
            parser.feed(stream[start:end])
        return list(parser.requests)

    assert [(each.unread, each.is_complete) for each in parsed([])] == [
        (body, True) for body in (b"", b"a", b"bc", b"")
    ]
    seeded = random.Random(0)
    for _ in range(200):
        assert parsed(sorted(seeded.sample(range(1, len(stream)), 8))) == parsed([])


@pytest.mark.parametrize("accepts", [True, False])
async def test_bytes_follow_a_websockets_handshake_only_if_the_server_accepts_it(connect, accepts):
    later = asyncio.Future()

    async def server(reader, writer):
        assert b"Upgrade: websocket" in await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello" if accepts else OK)
        later.set_result(await reader.read())

    reader, writer = await connect(server)
    writer.write(WEBSOCKET + FORGED)
    writer.write_eof()
    assert (await reader.read()).endswith(b"hello" if accepts else b"Connection: close\r\n\r\nok")
    assert await later == (FORGED if accepts else b"")


async def test_a_reply_streams_and_the_server_learns_that_the_guest_has_left(connect):
    left = asyncio.Future()

    async def server(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n%b\r\n" % await reader.readexactly(2))
        left.set_result(await reader.read())

    reader, writer = await connect(server)
    writer.write(POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"hi")
    await reader.readuntil(b"2\r\nhi\r\n")
    writer.close()
    assert await left == b""


@pytest.mark.parametrize(
    ("method", "reply", "goes_on"),
    [
        (b"HEAD", OK[:-2], True),
        (b"GET", b"HTTP/1.1 204 None\r\n\r\n", True),
        (b"GET", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nA: b\r\n\r\n", True),
        (b"GET", b"HTTP/1.1 200 OK\r\nContent-Length: 3000000\r\n\r\n" + bytes(3_000_000), True),
        (b"GET", b"HTTP/1.0 200 OK\r\nConnection: close\r\n\r\nall", False),
        (b"GET", OK[:-1], False),
    ],
    ids=["head", "no content", "chunked", "large", "until closed", "cut short"],
)
async def test_a_reply_arrives_as_it_was_sent(connect, method, reply, goes_on):
    async def server(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)

    reader, writer = await connect(server)
    writer.write(get().replace(b"GET", method) * 2)
    writer.write_eof()
    assert await reader.read() == reply * (2 if goes_on else 1)


async def test_a_service_that_fails_gives_502(connect, start_node, unused_tcp_port):
    head, body = await exchange(await connect(lambda reader, _: reader.read(1)), get())
    assert (head[:12], b"without a reply" in body) == (b"HTTP/1.1 502", True)
    node = await start_node(services={"model": f"http://127.0.0.1:{unused_tcp_port}"})
    await node.set_network({}, NAME)
    _, body = await exchange(await node.dial(NAME), get())
    assert body == b"agentenv gateway: cannot reach model.internal: ConnectionRefusedError\n"


async def test_connections_are_limited_and_end_with_their_permission(connect):
    first = await connect(Recording(), max_connections=1)
    with pytest.raises(ConnectionResetError):
        await exchange(await connect.node.dial(NAME), get())
    await connect.node.set_network({}, NAME, "203.0.113.1")
    assert (await exchange(first, get()))[1] == b"ok"
    await connect.node.set_network({"rules": {"site.test": []}})
    for guest in (first, await connect.node.dial(NAME)):
        with pytest.raises(ConnectionResetError):
            await guest[0].read()


async def test_only_its_exact_name_opens_a_service_and_a_host_that_lacks_it_says_so(start_node):
    node = await start_node(services={"model": "https://model.test"})
    assert (await node.set_network({"dnsServers": []}, "*.internal", "0.0.0.0/0")).diversion is None
    egress = await node.set_network({}, NAME)
    assert (egress.policy.allow, [each.port for each in egress.diversion.endpoints]) == ((NAME,), [80])
    with pytest.raises(ConflictError, match=r"no service model\.internal"):
        await (await start_node()).extensions.attach("me", node.stored, EgressPolicy())


def test_each_service_has_an_address_of_its_own_which_others_do_not_move():
    many = GatewaySettings(services={f"s{number}x{number}": "http://a" for number in range(256)}).endpoints()
    assert len({each.address for each in many.values() if each.address.is_link_local}) == 256
    alone, beside = (GatewaySettings(services=dict.fromkeys(names, "http://a")).endpoints() for names in ("b", "ab"))
    assert alone["b.internal"] == beside["b.internal"]


@pytest.mark.parametrize(
    ("services", "words"),
    [
        ({"a.internal": "http://a"}, "guests add .internal"),
        ({"a": "http://a", "A": "http://b"}, "only in case"),
        ({"a": "http://a/v1"}, "only the scheme, host and port"),
        ({"a": "a:80"}, "URL scheme"),
        ({"a": {"url": "http://a", "headers": {"Agentenv-Sandbox-Id": "x"}}}, "are the host's"),
        ({"a": {"url": "http://a", "headers": {"Key": "x\n"}}}, "line end"),
    ],
)
def test_a_bad_service_is_refused(services, words):
    with pytest.raises(ValueError, match=words):
        GatewaySettings(services=services)
