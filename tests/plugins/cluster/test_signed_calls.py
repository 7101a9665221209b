"""Calls between two nodes on loopback, through a relay of the test's own that may change or repeat them."""

import os
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer
from pydantic import ValidationError

from agentenv_host.api.server import Credentials
from agentenv_host.plugin.callers import Caller, acting_as
from agentenv_host.plugin.config_file import AgentSettings
from agentenv_host.plugin.errors import InvalidError, UnauthorizedError, UnavailableError
from agentenv_host.plugin.proxy import PEER_HEADER
from agentenv_plugins.cluster import nonces, signing
from agentenv_plugins.cluster.etcd import Item
from agentenv_plugins.cluster.nonces import Nonces
from agentenv_plugins.cluster.peers import CALLER_HEADER, REPLY_SIGNATURE, BrokenOffError, Peers, caller_of, json_of
from agentenv_plugins.cluster.schema import Keys, Member
from agentenv_plugins.cluster.settings import ClusterSettings
from agentenv_plugins.cluster.signed_calls import SignedCalls
from agentenv_plugins.cluster.view import View
from tests.images.certificates import Authority, verify_strictly_by_default

NEEDED = {"etcd": ["http://etcd.invalid"], "url": "https://node.invalid", "secret": "known to all the nodes"}
FRAME_OVERHEAD = 36


def member(url, node_id="b", protocol=2):
    return Member(id=node_id, url=str(url).rstrip("/"), platform="", drained=False, labels={}, protocol=protocol)


def peers_of(node_id, **settings):
    (view := View(Keys("tests"))).is_loaded = True
    return Peers(ClusterSettings(**NEEDED | settings), 1, view, node_id), view


class Receiver:
    def __init__(self, folder, **settings):
        self.peers, self.view = peers_of("b", **settings)
        self._folder, self._is_mutual = folder, settings.get("mutual_tls", False)
        self.served, self.streamed = [], []
        self.restart()

    def restart(self):
        self._calls = SignedCalls(self.peers.signer, Nonces(self._folder), "b", self._is_mutual)

    def hear_of(self, other):
        item = Item(Keys("tests").members + other.id, other.model_dump_json().encode(), 1)
        self.view.apply_membership([item], complete=False)

    def app(self):
        async def handle(request):
            return await self._calls.serve(request, self._serve)

        (app := web.Application()).router.add_route("*", "/{path:.*}", handle)
        return app

    async def _serve(self, request):
        if not self.peers.hops(request):
            raise web.HTTPUnauthorized
        if request.path == "/stream":
            try:
                async for chunk in request.content.iter_any():
                    self.streamed.append(chunk)
            except InvalidError as error:
                return web.json_response(str(error), status=400)
        self.served.append(request)
        if request.path == "/sends-itself":
            await (response := web.StreamResponse()).prepare(request)
            await response.write(b"in ")
            await response.write_eof(b"parts")
            return response
        if request.path in ("/raises", "/stream"):
            raise web.HTTPNoContent
        return web.json_response((await request.read()).decode(), status=201, headers={"Retry-After": "1"})


@dataclass
class Relay:
    target: str
    session: ClientSession
    on_call: object = lambda call: None
    on_reply: object = lambda reply: None
    calls: list = field(default_factory=list)
    replies: list = field(default_factory=list)

    async def handle(self, request):
        headers = {k: v for k, v in request.headers.items() if k not in ("Content-Length", "Transfer-Encoding")}
        call = SimpleNamespace(method=request.method, path=request.path_qs, headers=headers, body=await request.read())
        self.on_call(call)
        self.calls.append(call)
        self.on_reply(reply := await self.deliver(call))
        self.replies.append(reply)
        return web.Response(**vars(reply))

    async def deliver(self, call):
        async def body():
            yield call.body

        async with self.session.request(call.method, self.target + call.path, headers=call.headers, data=body()) as got:
            headers = {k: v for k, v in got.headers.items() if k != "Content-Length"}
            return SimpleNamespace(status=got.status, headers=headers, body=await got.read())


@pytest.fixture
async def undo():
    async with AsyncExitStack() as undo:
        yield undo


@pytest.fixture
async def rig(undo, tmp_path):
    receiver, (sender, _) = Receiver(tmp_path), peers_of("a")
    for peers in (sender, receiver.peers):
        undo.push_async_callback(peers.close)
    server = await undo.enter_async_context(TestServer(receiver.app()))
    relay = Relay(member(server.make_url("")).url, await undo.enter_async_context(ClientSession()))
    (app := web.Application(client_max_size=8 << 20)).router.add_route("*", "/{path:.*}", relay.handle)
    url = (await undo.enter_async_context(TestServer(app))).make_url("")

    async def send(path="/echo?a=1", body=b"body", method="POST", kind="api", **to):
        with acting_as(Caller("red")):
            return await sender.send(member(url, **to), method, path, body, {"Agentenv-Node": "self"}, kind=kind)

    return SimpleNamespace(receiver=receiver, relay=relay, send=send)


def stream_of(*chunks):
    async def iter_any():
        for chunk in chunks:
            yield chunk

    return SimpleNamespace(iter_any=iter_any)


async def test_a_call_and_its_reply_arrive_without_the_headers_that_were_added_on_the_way(rig):
    rig.relay.on_call = lambda call: call.headers.update({"Agentenv-As-Client": "1", "Idempotency-Key": "k"})
    rig.relay.on_reply = lambda reply: reply.headers.update({"X-Next-Token": "t"})
    reply = await rig.send()
    assert (reply.status, json_of(reply), set(reply.headers)) == (201, "body", {"Content-Type", "Retry-After"})
    (request,) = rig.receiver.served
    assert (set(request.headers), caller_of(request).team) == ({"Host", "Agentenv-Node", CALLER_HEADER}, "red")


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [("GET", "/sends-itself", (200, b"in parts")), ("DELETE", "/raises", (204, None)), ("HEAD", "/echo", (201, None))],
)
async def test_every_kind_of_reply_is_signed(rig, method, path, expected):
    reply = await rig.send(path, b"", method)
    assert (reply.status, reply.body) == expected


CHANGED_CALLS = {
    "body": lambda call: setattr(call, "body", b"bodY"),
    "method": lambda call: setattr(call, "method", "PUT"),
    "query": lambda call: setattr(call, "path", "/echo?a=2"),
    "header": lambda call: call.headers.update({"Agentenv-Node": "other"}),
    "caller": lambda call: call.headers.pop(CALLER_HEADER),
    "hops": lambda call: call.headers.update({PEER_HEADER: call.headers[PEER_HEADER].replace("api 1", "api 2")}),
    "proof": lambda call: call.headers.update({PEER_HEADER: "v2 nonsense"}),
}


@pytest.mark.parametrize("part", CHANGED_CALLS)
async def test_a_changed_call_is_not_served(rig, part):
    rig.relay.on_call = CHANGED_CALLS[part]
    with pytest.raises(UnavailableError, match="does not accept"):
        await rig.send()
    assert rig.receiver.served == []


@pytest.mark.parametrize("options", [{"node_id": "c"}, {"kind": "open"}])
async def test_a_call_for_another_node_or_for_a_stranger_is_not_taken_for_a_peers(rig, options):
    with pytest.raises(UnavailableError, match="does not accept"):
        await rig.send(**options)
    assert rig.receiver.served == []


@pytest.mark.parametrize("part", ["body", "status", "header", "signature", "all"])
async def test_a_changed_or_repeated_reply_is_not_believed(rig, part):
    await rig.send()
    rig.relay.on_reply = {
        "body": lambda reply: setattr(reply, "body", b'"bodY"'),
        "status": lambda reply: setattr(reply, "status", 429),
        "header": lambda reply: reply.headers.pop("Retry-After"),
        "signature": lambda reply: reply.headers.pop(REPLY_SIGNATURE),
        "all": lambda reply: vars(reply).update(vars(rig.relay.replies[0])),
    }[part]
    with pytest.raises(BrokenOffError, match="is not signed by it"):
        await rig.send()


async def test_a_call_is_served_once_even_across_a_restart(rig):
    await rig.send()
    for _ in range(2):
        assert b"received before" in (await rig.relay.deliver(rig.relay.calls[0])).body
        rig.receiver.restart()
    await rig.send()
    assert len(rig.receiver.served) == 2


def test_nonces_are_kept_for_as_long_as_their_calls_would_be_accepted(tmp_path, monkeypatch):
    monkeypatch.setattr(nonces, "time", SimpleNamespace(time=lambda: now))
    now = 6000
    seen = Nonces(tmp_path)
    with pytest.raises(UnauthorizedError, match="before this node started"):
        seen.use("early", now * 1000 - 1)
    for now in range(6000, 7000, 7):
        seen.use(f"at{now}", now * 1000)
        for then in range(6000, now, 7):
            with pytest.raises(UnauthorizedError, match="received before" if now - then <= 120 else "its time is"):
                seen.use(f"at{then}", then * 1000)
    assert len(list(tmp_path.glob("[0-9]*"))) <= 4


async def test_a_streamed_body_arrives_whole(rig):
    chunks = b"small", os.urandom(2 * signing.MAX_FRAME_BYTES + 1)
    assert (await rig.send("/stream", stream_of(*chunks))).status == 204
    assert b"".join(rig.receiver.streamed) == b"".join(chunks)


@pytest.mark.parametrize("change", ["byte", "order", "gap", "end", "length", "other call"])
async def test_no_byte_of_a_stream_is_used_after_a_change_to_it(rig, change):
    def changed(call):
        size = FRAME_OVERHEAD + 3
        first, second, third, end = (call.body[at : at + size] for at in range(0, len(call.body), size))
        rest = {
            "byte": second[:-1] + b"!" + third + end,
            "order": third + second + end,
            "gap": end,
            "end": b"",
            "length": b"\xff" + second[1:] + third + end,
            "other call": rig.relay.calls[0].body[size:],
        }
        call.body = first + rest[change]

    await rig.send("/stream", stream_of(b"one", b"two", b"six"))
    rig.receiver.streamed.clear()
    rig.relay.on_call = changed
    reply = await rig.send("/stream", stream_of(b"one", b"two", b"six"))
    assert (reply.status, rig.receiver.streamed) == (400, [b"one"])


async def test_the_first_releases_proof_is_accepted_only_while_it_has_a_member(rig):
    rig.receiver.hear_of(member("http://a", "a", protocol=1))
    assert json_of(await rig.send(protocol=1)) == "body"
    assert not rig.relay.calls[0].headers[PEER_HEADER].startswith(signing.PREFIX)
    rig.receiver.hear_of(member("http://a", "a"))
    with pytest.raises(UnavailableError, match="does not accept"):
        await rig.send(protocol=1)


async def test_with_mutual_tls_the_secret_alone_is_not_enough(undo, tmp_path, monkeypatch):
    def files_of(authority, name):
        return dict(zip(("certificate", "key"), authority.issue(name, "127.0.0.1"), strict=True))

    async def send(to, **settings):
        sender, _ = peers_of("a", authority=ours.certificate, **settings)
        undo.push_async_callback(sender.close)
        return await sender.send(to, "POST", "/echo", b"body", {})

    verify_strictly_by_default(monkeypatch)
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    receiver = Receiver(tmp_path / "nonces", mutual_tls=True, **(files := files_of(ours, "b")))
    undo.push_async_callback(receiver.peers.close)
    receiver.hear_of(member("http://c", "c", protocol=1))
    tls = {"listen": "127.0.0.1:443", "client_authority": ours.certificate, **files}
    secure, plain = (TestServer(receiver.app()) for _ in range(2))
    await secure.start_server(ssl=Credentials(AgentSettings(api_key="key", tls=tls)).context)
    for server in (secure, plain):
        await undo.enter_async_context(server)
    url, own = secure.make_url(""), files_of(ours, "a")

    for to in (member(url), member(url, protocol=1), member(plain.make_url(""))):
        with pytest.raises(UnavailableError, match="does not accept"):
            await send(to)
    with pytest.raises((UnavailableError, BrokenOffError)):
        await send(member(url), **files_of(theirs, "a"))
    with pytest.raises(UnavailableError, match="needs https"):
        await send(member(plain.make_url("")), mutual_tls=True, **own)
    assert receiver.served == []
    assert json_of(await send(member(url), mutual_tls=True, **own)) == "body"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"mutual_tls": True}, "needs a certificate"),
        ({"mutual_tls": True, "certificate": "c", "key": "k", "url": "http://node.invalid"}, "with https"),
        ({"certificate": "c"}, "give both certificate and key"),
    ],
)
def test_half_of_the_settings_for_mutual_tls_are_refused(settings, problem):
    with pytest.raises(ValidationError, match=problem):
        ClusterSettings(**NEEDED | settings)
