"""A sandbox's `httpsPorts` and `exposeLocalhostPorts` decide how its ports are connected to."""

import asyncio
import os

import pytest
from pydantic import ValidationError

from agentenv_host.plugin import envd
from agentenv_plugins.proxy.port_fields import PortsBody
from tests.images.certificates import Authority
from tests.plugins.proxy.ends import OK, UPGRADE, opened, request

TLS_PORT, RELAY_PORT = 8443, 40000


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """For another name, from an authority that nobody knows."""
    return Authority(tmp_path_factory.mktemp("tls") / "authority").server_context("elsewhere.invalid")


def give(rig, **fields):
    rig.router.network_fields = lambda sandbox_id, extension: fields


@pytest.fixture
async def secure(rig, tls):
    give(rig, httpsPorts=[TLS_PORT, 8000, 8444])
    await rig.listen(TLS_PORT, ssl=tls)


async def test_a_listed_port_is_reached_by_tls_and_its_connection_is_kept(rig, secure):
    client, guest = await opened(rig, request(port=TLS_PORT))
    for _ in range(2):
        guest.send(OK)
        await client.expect(OK)
        client.send(request(port=TLS_PORT))
        await guest.expect(request(port=TLS_PORT))
    await opened(rig, request(port=envd.PORT))


@pytest.mark.parametrize("has_length", [True, False])
async def test_a_long_reply_arrives_decrypted_and_whole_though_the_guest_closes_at_once(rig, secure, has_length):
    client, guest = await opened(rig, request(port=TLS_PORT, version=b"1.0"))
    body = os.urandom(8 << 20)
    guest.send(b"HTTP/1.1 200 OK\r\n%b\r\n%b" % (b"Content-Length: %d\r\n" % len(body) * has_length, body))
    guest.writer.close()
    await client.until()
    await asyncio.sleep(0.1)  # so that the proxy has to hold the guest back
    assert await client.rest() == body


async def test_a_websocket_goes_through_tls(rig, secure):
    client, guest = await opened(rig, request(UPGRADE, port=TLS_PORT))
    guest.send(b"HTTP/1.1 101 Switching Protocols\r\n%b\r\nhello" % UPGRADE)
    await client.until()
    await client.expect(b"hello")
    client.send(b"goodbye")
    client.writer.close()
    assert await guest.rest() == b"goodbye"


async def test_a_listed_port_that_speaks_plain_http_gets_no_request(rig, secure):
    client = await rig.connect()
    client.send(request(version=b"1.0"))
    guest = await rig.accept()
    await guest.expect(b"\x16\x03")
    guest.send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    reply = await client.rest()
    assert (reply[:12], b"is in httpsPorts, but did not complete a TLS handshake" in reply) == (b"HTTP/1.1 502", True)


async def test_tls_goes_through_the_relay_to_loopback(rig, secure, tls):
    await rig.listen(RELAY_PORT, ssl=tls)
    client, guests_envd = await opened(rig, request(port=8444))
    guests_envd.send(b'HTTP/1.1 200 OK\r\nContent-Length: 15\r\n\r\n{"port": %d}' % RELAY_PORT)
    guest = await rig.accept()
    await guest.expect(request(port=8444))
    guest.send(OK)
    await client.expect(OK)


async def test_envd_is_asked_for_no_relay_unless_loopback_is_exposed(rig):
    give(rig, exposeLocalhostPorts=False)
    client = await rig.connect()
    client.send(request(port=8001, version=b"1.0"))
    assert b"its port is not open: 8001" in await client.rest()
    assert rig.accepted.empty()
    await opened(rig)


@pytest.mark.parametrize("ports", ["[0]", "[65536]", "[49983]", '["443"]', "443", str(list(range(1, 130)))])
def test_a_list_of_what_cannot_be_https_ports_is_refused(ports):
    with pytest.raises(ValidationError):
        PortsBody.model_validate_json(f'{{"httpsPorts": {ports}}}')
