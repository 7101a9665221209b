"""Which requests get a secret, and how a connection goes through an egress proxy."""

import asyncio
import ssl

import pytest

from agentenv_host.plugin.callers import Caller, acting_as
from agentenv_host.plugin.errors import ConflictError, InvalidError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_plugins.gateway import connection, extension
from agentenv_plugins.gateway.protocol import Profile
from agentenv_plugins.s3.folder import FolderStore
from tests.images.certificates import Authority
from tests.plugins.gateway.peers import Recording, exchange, get

SITE, TOKEN = "site.test", "${e2b.secrets.token}"


def rule(domain=SITE, **headers):
    return {"rules": {domain: [{"transform": {"headers": headers}}]}}


def trusting(pem):
    (context := ssl.create_default_context(cadata=pem)).verify_flags |= ssl.VERIFY_X509_STRICT
    return context


@pytest.fixture
async def site(tmp_path, listen, monkeypatch):
    site = Recording()
    site.authority = Authority(tmp_path / "authority")
    site.port = await listen(site, ssl=site.authority.server_context(SITE))
    monkeypatch.setattr(connection, "HTTPS_PORT", site.port)
    return site


@pytest.fixture
async def node(start_node, site):
    node = await start_node(authority=site.authority.certificate)
    await node.call("create", name="token", value="one")
    return node


def visit(node, site, name=SITE, trusted=None):
    return node.dial(port=site.port, ssl=trusting((trusted or node).extension._authority_pem), server_hostname=name)


async def test_a_request_gets_the_present_value_if_its_host_is_the_name_that_it_connected_to(node, site):
    await node.set_network(rule("*.TEST", Auth=f"Bearer {TOKEN.replace('token', 'Token')}"))
    guest = await visit(node, site, "Site.test")
    for host in (SITE, "SITE.test.:443", "other.test", "site.test:444", "site.test.other.test"):
        await exchange(guest, get("AUTH: mine", "X-Forwarded-Host: other.test", host=host))
    await node.call("update", "token", value=r"two\1")
    await exchange(guest, get())
    assert site.values("auth") == [["Bearer one"], ["Bearer one"], [], [], [], [r"Bearer two\1"]]
    assert (site.connections, any(site.values("forwarded"))) == (1, False)
    await node.call("delete", "token")
    head, body = await exchange(guest, get())
    assert (head[:12], b"has been deleted" in body, len(site.requests)) == (b"HTTP/1.1 502", True, 6)
    assert await guest[0].read() == b""


async def test_a_placeholder_stands_for_a_secret_of_the_sandboxs_own_team(node, site):
    randomized = await node.call("create", name="hidden", value="x", randomizedPlaceholder=True)
    with acting_as(Caller("red")):
        for placeholder in (TOKEN, randomized["placeholder"]):
            with pytest.raises(InvalidError, match="no secret has that placeholder"):
                await node.set_network(rule(Auth=placeholder))
        await node.call("create", name="token", value="red's")
        await node.set_network(rule(Auth=TOKEN))
    await node.call("update", "token", value="two")
    await exchange(await visit(node, site), get())
    assert site.values("auth") == [["red's"]]


async def test_a_server_without_the_names_certificate_gets_nothing(node, site):
    await node.set_network(rule("other.test", Auth=TOKEN))
    _, body = await exchange(await visit(node, site, "other.test"), get(host="other.test"))
    assert (b"cannot trust the certificate of other.test" in body, site.requests) == (True, [])


async def test_a_name_without_a_rule_keeps_its_own_certificate(node, site):
    await node.set_network(rule("*.site.test", Auth=TOKEN))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)).load_verify_locations(site.authority.certificate)
    await exchange(await node.dial(port=site.port, ssl=context, server_hostname=SITE), get("Auth: mine"))
    assert site.values("auth") == [["mine"]]


async def test_the_guest_learns_that_the_site_has_closed_an_idle_connection(node, site, listen, monkeypatch):
    async def once(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    site.port = await listen(once, ssl=site.authority.server_context(SITE))
    monkeypatch.setattr(connection, "HTTPS_PORT", site.port)
    await node.set_network(rule())
    await exchange(guest := await visit(node, site), get())
    assert await guest[0].read() == b""


async def test_a_randomized_placeholder_applies_only_where_the_guest_sent_it(node, site):
    placeholder = (await node.call("create", name="hidden", value="two", randomizedPlaceholder=True))["placeholder"]
    await node.set_network(rule(Auth=f" Key {placeholder}", Plain="yes"))
    assert node.extensions.describe(node.stored) == rule(Plain="yes")
    guest = await visit(node, site)
    for lines in ([f"auth: Key {placeholder}"], ["Auth: Key guess"], [], [f"Auth: Key {placeholder}", "Auth: x"]):
        await exchange(guest, get(*lines))
    assert site.values("auth") == [["Key two"], [], [], []]
    for wrong in ("${e2b.secrets.hidden}", placeholder[:-9] + "0" * 8 + "}"):
        with pytest.raises(InvalidError, match="no secret has that placeholder"):
            await node.set_network(rule(Auth=wrong))


def test_the_exact_name_wins_and_then_the_longest_suffix():
    profile = Profile(rules={key: {"Key": key} for key in ("a.b.test", "*.b.test", "*.test")})
    found = [profile.rule_for(name) for name in ("a.b.test", "x.a.b.test", "b.test", "test")]
    assert [each and each["Key"] for each in found] == ["a.b.test", "*.b.test", "*.test", None]


async def test_nodes_with_one_key_share_secrets_and_an_authority_and_others_refuse(
    start_node, site, tmp_path, monkeypatch
):
    monkeypatch.setattr(extension, "COPY_INTERVAL_S", 0.01)
    (tmp_path / "store").mkdir()
    await (store := FolderStore(tmp_path / "store")).start()
    first, second = [await start_node(store, key="k" * 32, authority=site.authority.certificate) for _ in range(2)]
    await first.call("create", name="token", value="the first value")
    await first.set_network(rule(Auth=TOKEN))
    await second.extensions.attach("me", first.stored, EgressPolicy())
    await exchange(guest := await visit(second, site, trusted=first), get())
    assert site.values("auth") == [["the first value"]]
    await first.call("update", "token", value="the second value")
    while site.values("auth")[-1] != ["the second value"]:
        await exchange(guest, get())
    assert not any(b" value" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    with pytest.raises(ConflictError, match="under another key"):
        await (other := await start_node(store, key="o" * 32)).extensions.attach("me", first.stored, EgressPolicy())
    with pytest.raises(ConflictError, match="the secret token was sealed with another key"):
        await other.set_network(rule(Auth=TOKEN))
    with pytest.raises(ConflictError, match=r"the same gateway\.key"):
        await (await start_node(store)).call("create", name="other", value="x")


@pytest.mark.parametrize(
    ("answers", "names", "asked", "reply"),
    [
        (b"\5\2\1\0\5\0\0\3\1x\0\0", [SITE], b"\3\x09site.test", b"hello"),
        (b"\5\2\1\0\5\0\0\4" + bytes(18), [], b"\1\x7f\0\0\1", b"hello"),
        (b"\5\2\1\0\5\2\0\1", [], b"\1\x7f\0\0\1", None),
        (b"\5\2\1\1", [], None, None),
    ],
    ids=["by name", "by address", "refused", "wrong password"],
)
async def test_a_connection_goes_through_the_egress_proxy_or_fails(node, listen, answers, names, asked, reply):
    received = asyncio.Future()

    async def proxy(reader, writer):
        writer.write(answers + (reply or b""))
        received.set_result(await reader.read())

    await node.set_network(
        {"egressProxy": {"address": f"127.0.0.1:{await listen(proxy)}", "username": "u", "password": "hush"}}
    )
    assert "hush" not in str(node.stored)
    reader, writer = await node.dial(*names, port=22)
    writer.write_eof()
    if reply:
        assert await reader.read() == reply
    else:
        with pytest.raises(ConnectionResetError):
            await reader.read()
    assert await received == b"\5\2\0\2\1\1u\4hush" + (b"\5\1\0%b\0\x16" % asked if asked else b"")


async def test_name_servers_are_open_only_while_a_domain_is_allowed(start_node):
    async def opened(fields, *allow):
        return (await node.set_network(fields, *allow)).policy.allow[len(allow) :]

    node, own = await start_node(services={"model": "http://a"}), {"dnsServers": ["203.0.113.53"]}
    assert (await opened({}, SITE), node.stored) == ((), {})
    assert await opened(own, SITE) == ("203.0.113.53",)
    assert await opened(own, "203.0.113.1", "model.internal") == ()
    node = await start_node(default_dns_servers=["203.0.113.8"])
    assert await opened({}, SITE) == ("203.0.113.8",)
    assert node.extensions.describe(node.stored) == {"dnsServers": ["203.0.113.8"]}
    assert await opened({"dnsServers": []}, SITE) == ()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rules": {"*": []}}, "is not a name"),
        ({"rules": {"203.0.113.1": []}}, "is not a name"),
        ({"rules": {"a.test": [], "A.test": []}}, "given twice"),
        ({"rules": {f"n{number}.test": [] for number in range(11)}}, "at most 10"),
        ({"rules": {SITE: [{}, {}]}}, "at most 1 "),
        ({"rules": {SITE: [{"transform": {"body": "x"}}]}}, "Extra inputs"),
        (rule(**{f"H{number}": "" for number in range(21)}), "at most 20"),
        (rule(A="x" * 2049), "at most 2048"),
        (rule(A="b\r\nC: d"), "line end"),
        (rule(**{"A b": "c"}), "not the name of a header"),
        (rule(Host="other.test"), "cannot be set"),
        (rule(A="1", a="2"), "set twice"),
        (rule(A="${e2b.secrets.absent}"), "no secret has that placeholder"),
        (rule(A="${e2b.secret.token}"), "not a secret's"),
        (rule(A="${e2b.identity.tokens.aws}"), "identity tokens are not supported"),
        (rule("model.internal"), "cannot apply to the service"),
        ({"egressProxy": {"address": "10.0.0.1:1080"}}, "closed to sandboxes"),
        ({"egressProxy": {"address": "203.0.113.1:65536"}}, "HOST:PORT"),
        ({"egressProxy": {"address": "203.0.113.1:1", "username": "é" * 128}}, "255 bytes"),
        ({"egressProxy": {"address": "203.0.113.1:1", "password": "x"}}, "needs a username"),
        ({"egressProxy": {"address": "203.0.113.1:1", "tls": {"enabled": False, "serverName": "a"}}}, "enabled: true"),
        ({"egressProxy": {"address": "203.0.113.1:1", "tls": {"enabled": True, "caCert": "x"}}}, "no certificate"),
        ({"dnsServers": ["10.0.0.1"]}, "closed to sandboxes"),
        ({"dnsServers": ["dns.test"]}, "dnsServers.0"),
    ],
)
async def test_a_bad_field_is_refused(start_node, fields, words):
    with pytest.raises(InvalidError, match=words):
        await (await start_node(services={"model": "http://a"})).set_network(fields)
