"""HTTP, server-sent events and WebSockets to a guest's own services, and what never crosses."""

import os
import re
import zlib
from contextlib import nullcontext
from pathlib import Path

import httpx
import pytest

from tests.hosts.keeper import Keeper, guest_request
from tests.hosts.proxy_workers import start_all_workers
from tests.scenarios.shell import run
from tests.scenarios.websocket import close_code, websocket

portable = pytest.mark.portable


def test_events_arrive_one_by_one_and_a_websocket_echoes(host, keeper, amount):
    with httpx.stream("GET", f"{host.url}/stream", **guest_request(host, keeper.sandbox_id)) as reply:
        assert reply.headers["Content-Type"] == "text/event-stream"
        events = reply.iter_raw()
        for text in ("one", "two"):
            keeper.ask(f"announce/{text}")
            assert next(events) == f"data: {text}\n\n".encode()

    with websocket(host, keeper.sandbox_id) as connection:
        for message in ("text é", os.urandom(amount(4, 20, lab=(1, 2)) << 20)):
            connection.send(message)
            assert connection.recv() == message


@portable
def test_a_websocket_closes_as_its_peers_closed_it(host, sandbox, keeper):
    for order, code in (("close 4001", 4001), ("close ", 1005), ("drop", None)):
        with websocket(host, sandbox.sandbox_id) as connection:
            connection.send(order)
            assert close_code(connection) == code
    for code, echoed in ((4001, 4001), (None, 1005)):
        with websocket(host, sandbox.sandbox_id) as connection:
            connection.close(code)
            assert close_code(connection) == echoed

    with websocket(host, sandbox.sandbox_id) as connection:
        connection.socket.shutdown(2)
        host.wait(lambda: run(sandbox, "ss -Ht state established 'sport = 8000'") == "")


@portable
def test_each_way_of_naming_a_port_delivers_the_request_as_sent(host, keeper):
    private = {"X-API-Key": "secret", "X-Agentenv-Control": "1", "E2B-Traffic-Access-Token": "secret"}
    for prefix, routing in (
        ("", {"E2b-Sandbox-Id": keeper.sandbox_id, "E2b-Sandbox-Port": "8000"}),
        ("", {"Host": f"8000-{keeper.sandbox_id}.sandbox.invalid:443"}),
        ("/proxy", {"x-agentenv-sandbox-id": keeper.sandbox_id, "x-agentenv-target-port": "8000"}),
    ):
        seen = host.api("GET", f"{prefix}/echo/a%2Fb%20c?q=%26&r=", headers=routing | private | {"Custom": "kept"}).text
        assert seen.startswith("GET /echo/a%2Fb%20c?q=%26&r= HTTP/1.1\r\n")
        assert "Custom: kept" in seen
        assert not any(name.lower() in seen.lower() for name in private)


@portable
def test_services_on_the_guests_loopback_are_reached(host, keeper):
    for port in (8001, 8002):
        assert httpx.get(f"{host.url}/memory", **guest_request(host, keeper.sandbox_id, port)).json() == []
    with websocket(host, keeper.sandbox_id, 8001) as connection:
        connection.send("there")
        assert connection.recv() == "there"


@portable
def test_private_ports_need_the_sandboxs_own_traffic_token(host):
    network = {"allow_public_traffic": False, "mask_request_host": "app.invalid:${PORT}"}
    sandbox = host.create(network=network, lifecycle={"on_timeout": "pause", "auto_resume": True})
    Keeper.start(host, sandbox)
    (child,) = sandbox.fork()
    sandbox.pause()

    def ask(target, token):
        options = guest_request(host, target.sandbox_id, **{"E2B-Traffic-Access-Token": token})
        return httpx.get(f"{host.url}/echo", **options)

    for target, wrong in ((sandbox, ""), (sandbox, child.traffic_access_token), (child, sandbox.traffic_access_token)):
        assert ask(target, wrong).status_code == 403
    assert sandbox.get_info().state == "paused"
    for target in (sandbox, child):
        assert "Host: app.invalid:8000\r\n" in ask(target, target.traffic_access_token).text


@portable
def test_a_signed_url_finds_its_sandbox_and_allows_only_what_was_signed(host):
    other, sandbox = host.create(), host.create()

    def send(method, url, **options):
        return httpx.request(method, url, trust_env=False, timeout=60 * host.scale, **options)

    assert send("POST", sandbox.upload_url("a b+é"), files={"file": b"signed"}).is_success
    assert not other.files.exists("a b+é")
    url = sandbox.download_url("a b+é", use_signature_expiration=600)
    assert send("GET", url).content == b"signed"
    assert send("POST", url, files={"file": b"overwritten"}).status_code == 401
    assert send("GET", re.sub("path=[^&]*", "path=/etc/shadow", url)).status_code == 401
    expired = send("GET", sandbox.download_url("a b+é", use_signature_expiration=-10))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


@portable
def test_envd_wants_its_token_and_takes_no_orders_from_clients(host, sandbox):
    options = guest_request(host, sandbox.sandbox_id, 49983, **{"X-Agentenv-Control": "1"})
    assert httpx.get(f"{host.url}/files?path=/etc/passwd", **options).status_code == 401
    assert httpx.post(f"{host.url}/init", json={}, **options).status_code == 403


@portable
def test_what_cannot_be_reached_says_why(host, sandbox, keeper):
    def refusal(sandbox_id, port, path="/"):
        reply = httpx.get(host.url + path, **guest_request(host, sandbox_id, port))
        return reply.status_code, reply.json()["message"]

    assert refusal(sandbox.sandbox_id, 81) == (502, "the sandbox is running, but its port is not open: 81")
    assert refusal(sandbox.sandbox_id, "80/x")[0] == 400
    assert refusal(sandbox.sandbox_id, 8000, "/upgrade")[0] == 502
    assert host.api("GET", "/proxy/", headers={}).status_code == 400
    status, message = refusal("absent", 80)
    assert status == 502
    assert "was not found" in message


@pytest.fixture
def small_sandbox(host, baseline, amount):
    memory_mib = amount(host.memory_mib, 256, lab=None)
    with nullcontext("base") if memory_mib == host.memory_mib else baseline.template_of_its_own() as template:
        yield host.create(template, memory_mb=memory_mib)


@portable
def test_large_transfers_keep_their_checksum_and_the_agents_memory_flat(host, small_sandbox, amount, record_property):
    sandbox, (file_mib, stdout_mib) = small_sandbox, amount((96, 8), (2048, 100), lab=None)
    statuses, sent = [Path(f"/proc/{pid}/status") for pid in (host.agent_pid(), *start_all_workers(host, sandbox))], 0

    def peak_mib():
        return sum(int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) for status in statuses) >> 10

    def upload():
        nonlocal sent
        for _ in range(file_mib):
            sent = zlib.crc32(chunk := os.urandom(1 << 20), sent)
            yield chunk

    token = host.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    headers = {"X-Access-Token": token, "Content-Type": "application/octet-stream"}
    for status in statuses:
        status.with_name("clear_refs").write_text("5")  # forget the peak so far
    before, received = peak_mib(), 0
    options = guest_request(host, sandbox.sandbox_id, 49983, **headers)
    httpx.post(f"{host.url}/files?path=big", content=upload(), **options).raise_for_status()
    for chunk in sandbox.files.read("big", format="stream"):
        received = zlib.crc32(chunk, received)
    assert received == sent

    line = "0123456789abcde\n"
    printed = run(sandbox, f"yes {line.strip()} | head -c {stdout_mib}M")
    assert (len(printed), zlib.crc32(printed.encode())) == (
        stdout_mib << 20,
        zlib.crc32(line.encode() * (stdout_mib << 16)),
    )
    record_property("MiB added to the peaks of the agent and its workers", peak_mib() - before)
    assert peak_mib() - before < 24
