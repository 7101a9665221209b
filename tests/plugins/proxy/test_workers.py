"""Connections move between the agent and its workers, and requests in a worker outlive the agent."""

import asyncio
import json

import pytest

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import CapacityError, HostError
from agentenv_host.plugin.proxy import Ingress, Peer, Route
from agentenv_plugins.proxy import protocol
from tests.plugins.proxy.ends import CHUNKED, OK, SANDBOX, opened, request, until

START = b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"\r\n"
ENVD_STREAM = START[:-2].replace(CHUNKED, b"Content-Type: application/connect+json\r\n" + CHUNKED) + b"\r\n"
FOR_THE_API = b"GET / HTTP/1.1\r\nHost: api\r\n\r\n"


@pytest.fixture
def workers():
    return 1


@pytest.fixture(autouse=True)
def _no_linger_at_exit(monkeypatch):
    monkeypatch.setattr("agentenv_plugins.proxy.provider.LINGER_AT_EXIT_S", 0)


@pytest.fixture
def lasting_leases(monkeypatch):
    monkeypatch.setattr("agentenv_plugins.proxy.leases.LINGER_S", 3600)


async def streaming(rig, start=START, **options):
    client, guest = await opened(rig, request(**options))
    guest.send(start)
    await client.expect(start)
    return client, guest


async def answered(client, guest, sent=None):
    client.send(sent := sent or request())
    await guest.expect(sent)
    guest.send(OK)
    await client.expect(OK)


async def kept(rig):
    """Both ends of connections that are idle, the client's in a worker."""
    client, guest = await opened(rig)
    guest.send(OK)
    await client.expect(OK)
    return client, guest


async def last_error(client):
    return envd.decode(await client.read(int(await client.until(b"\r\n"), 16)))[1]["error"]["message"]


# Starting.


@pytest.mark.parametrize("workers", [2])
async def test_a_worker_starts_only_for_a_guest_and_only_when_each_has_a_connection(rig):
    (client := await rig.connect()).send(FOR_THE_API + request().replace(SANDBOX.encode(), b"b" * 20))
    await client.until(b'not found"}')
    assert not rig.supervisor.tasks
    for count in (1, 2, 2):
        await opened(rig)
        assert len(rig.supervisor.tasks) == count


@pytest.mark.parametrize("workers", [2])
async def test_a_connection_that_goes_back_and_forth_needs_one_worker(rig):
    client, guest = await kept(rig)
    for _ in range(3):
        client.send(FOR_THE_API + request())
        await guest.expect(request())
        guest.send(OK)
        await client.until(b"0 bytes for api" + OK)
    assert len(rig.supervisor.tasks) == 1


async def test_if_no_worker_can_start_the_agent_says_so_and_carries_the_traffic(rig, caplog):
    async def run(program):
        raise HostError("no room for a process")

    rig.supervisor.run = run
    await answered(*await kept(rig))
    assert caplog.text.count("no room for a process") == 1


async def test_a_worker_that_dies_gives_its_routes_back_and_is_replaced(rig):
    client, _ = await streaming(rig)
    await rig.supervisor.end_all()
    assert await client.rest() == b""
    await until(lambda: not rig.guest.routes_open)
    await kept(rig)
    assert rig.supervisor.tasks


# Handing over.


async def test_100_continue_is_sent_once_wherever_the_request_is_first_read(rig):
    lines = b"Expect: 100-continue\r\nContent-Length: 2\r\n"
    client, guest = await opened(rig, request(lines, b"PUT"))
    await client.expect(b"HTTP/1.1 100 Continue\r\n\r\n")
    client.send(b"ab")
    await guest.expect(b"ab")
    guest.send(OK)
    await client.expect(OK)
    client.send(b"PUT / HTTP/1.1\r\nHost: api\r\n%b\r\n" % lines)
    await client.expect(b"HTTP/1.1 100 Continue\r\n\r\n")
    client.send(b"ab")
    assert (await client.until(b"2 bytes for api")).startswith(b"HTTP/1.1 200 ")


async def test_a_reply_that_is_still_unsent_comes_before_the_next_process_replies(rig):
    client, size = await rig.connect(), 9_000_000
    client.send(b"GET /?size=%d HTTP/1.1\r\nHost: api\r\n\r\n" % size + request() + FOR_THE_API)
    await client.until()
    await client.expect(b"x" * size)
    (guest := await rig.accept()).send(long := b"HTTP/1.1 200 OK\r\nContent-Length: 900000\r\n\r\n" + bytes(900_000))
    await guest.expect(request())
    await client.expect(long)
    await client.until(b"0 bytes for api")


async def test_a_request_for_another_node_goes_back_to_the_agent(rig):
    async def connect(protocol):
        raise OSError

    client, _ = await kept(rig)
    rig.router.peers["b" * 20] = Peer("http://other", connect, asyncio.Future(), "proof")
    client.send(request().replace(SANDBOX.encode(), b"b" * 20))
    assert b"the node at http://other is not answering" in await client.until(b"}")


# Leases.


async def test_a_lease_serves_many_requests_and_checks_the_token_of_each(rig, lasting_leases):
    rig.guest.ingress = Ingress(traffic_token="right")
    client, guest = await opened(rig, request(b"E2B-Traffic-Access-Token: right\r\n"))
    guest.send(OK)
    await client.expect(OK)
    client.send(request(b"E2B-Traffic-Access-Token: wrong\r\n"))
    assert (await client.until(b"}")).startswith(b"HTTP/1.1 403 ")
    client.send(request(b"E2B-Traffic-Access-Token: right\r\n"))
    await guest.expect(request())
    assert (rig.guest.routes_taken, rig.guest.routes_open) == (1, 1)


async def test_a_wrong_token_on_a_workers_connection_wakes_nothing(rig):
    rig.guest.ingress = Ingress(traffic_token="right")
    client, guest = await opened(rig, request(port=envd.PORT))
    guest.send(OK)
    await client.expect(OK)
    await until(lambda: not rig.guest.routes_open)
    client.send(request())
    assert (await client.until(b"}")).startswith(b"HTTP/1.1 403 ")
    assert rig.guest.routes_taken == 1


async def test_after_a_transition_has_begun_a_request_asks_the_agent_though_a_stream_is_open(rig, lasting_leases):
    def route(sandbox_id):
        raise CapacityError("no room to wake it")

    await streaming(rig)
    client, _ = await kept(rig)
    rig.router.route = route
    rig.guest.next_transition.set_result(None)
    await asyncio.sleep(0)
    client.send(request())
    head, body = await client.until(), await client.until(b"}")
    assert b"Retry-After: 2\r\n" in head
    assert json.loads(body) == {"code": 429, "message": "no room to wake it"}
    assert rig.guest.routes_open == 1


async def test_a_client_that_leaves_while_its_sandbox_wakes_leaves_no_lease(rig):
    awake, real = asyncio.Event(), rig.router.peer_for

    async def peer_for(*arguments):
        await real(*arguments)
        if len(rig.router.asked) == 2:  # for the worker
            await awake.wait()

    rig.router.peer_for = peer_for
    (client := await rig.connect()).send(request())
    await until(lambda: len(rig.router.asked) == 2)
    client.writer.write_eof()
    await client.rest()
    awake.set()
    await until(lambda: rig.guest.routes_taken and not rig.guest.routes_open)
    assert rig.accepted.empty()


async def test_a_client_that_does_not_read_holds_no_route_once_the_vm_has_stopped(rig):
    client, guest = await streaming(rig, ENVD_STREAM, port=envd.PORT)
    frame = envd.frame("x" * (1 << 20))
    await guest.flood(b"%x\r\n%b\r\n" % (len(frame), frame))
    rig.guest.route.ended.set_result("it was killed")
    await until(lambda: not rig.guest.routes_open)
    while (frame := await client.read(int(await client.until(b"\r\n"), 16) + 2)).endswith(b'x"\r\n'):
        pass
    assert b"it was killed" in frame


async def test_no_socket_is_opened_through_a_route_that_has_ended(rig):
    def open_socket():
        ended.set_result("it was killed")  # the worker has yet to hear, and tries envd's relay next
        raise ConnectionRefusedError

    ended = asyncio.Future()
    rig.guest.route = Route(open_socket, ended)
    (client := await rig.connect()).send(request())
    assert b"it was killed" in await client.until(b"}")


# The agent's restart.


async def test_an_agent_that_stops_with_no_vm_leaves_no_worker(rig):
    client, guest = await kept(rig)
    rig.guest.route.ended.set_result("it was killed")
    await rig.stop()
    assert (await client.rest(), await guest.rest()) == (b"", b"")
    assert not rig.supervisor.tasks
    assert not any((rig.runtime / "proxy").iterdir())


async def test_a_stream_outlives_the_agent_and_its_connection_moves_to_the_next(rig):
    client, guest = await streaming(rig)
    (worker,) = rig.supervisor.tasks.values()
    await rig.stop()
    guest.send(rest := b"2\r\nok\r\n0\r\n\r\n")
    await client.expect(rest)
    assert await guest.rest() == b""
    client.send(request())
    await rig.start()
    await (await rig.accept()).expect(request())
    await until(worker.done)


async def test_each_later_agent_counts_a_stream_and_ends_it_with_its_vm(rig):
    client, guest = await streaming(rig, ENVD_STREAM, port=envd.PORT)
    for _ in range(2):
        await rig.stop()
        assert rig.guest.routes_open == 0
        await rig.start()
        assert rig.guest.routes_open == 1
    rig.guest.route.ended.set_result("it was killed")
    assert await last_error(client) == "it was killed"
    assert await guest.rest() == b""
    await until(lambda: not (rig.supervisor.tasks or rig.guest.routes_open))


async def test_a_stream_whose_sandbox_was_paused_meanwhile_ends_and_resumes_nothing(rig):
    client, _ = await streaming(rig, ENVD_STREAM, port=envd.PORT)
    await rig.stop()
    rig.guest.next_transition = None
    await rig.start()
    assert await last_error(client) == f"sandbox {SANDBOX} was not found: it is paused"
    assert rig.guest.routes_taken == 1


async def test_a_worker_of_another_version_is_ended(rig, monkeypatch, caplog):
    client, _ = await streaming(rig)
    await rig.stop()
    monkeypatch.setattr(protocol, "VERSION", protocol.VERSION + 1)
    await rig.start()
    assert await client.rest() == b""
    assert "does not answer in version" in caplog.text
    await kept(rig)


def test_the_records_of_this_version_stay_as_they_are():
    """A later release must understand them, or raise the version."""
    assert protocol.VERSION == 2
    assert {name: " ".join(kind._fields) for name, kind in protocol.KINDS.items()} == {
        "Handover": "received signer",
        "Hello": "connections leases",
        "Closed": "",
        "Ask": "call sandbox_id port method path proof token",
        "Release": "lease",
        "Dial": "call route port",
        "Granted": "call route traffic_token host_mask https_ports expose_localhost",
        "Refused": "call status message retry_after_s",
        "Elsewhere": "call",
        "Dialled": "call errno",
        "Revoke": "lease",
        "Ended": "route reason",
        "Retire": "",
    }
