"""HTTP to a guest's own services, and what never crosses."""

import httpx
import pytest

from tests.hosts.keeper import guest_request

pytestmark = pytest.mark.portable


def test_a_request_arrives_as_sent_but_for_the_agents_own_headers(host, keeper):
    private = {"X-API-Key": "secret", "X-Agentenv-Control": "1"}
    options = guest_request(host, keeper.sandbox_id, Custom="kept", **private)
    seen = httpx.get(f"{host.url}/echo/a%2Fb%20c?q=%26&r=", **options).text
    assert seen.startswith("GET /echo/a%2Fb%20c?q=%26&r= HTTP/1.1\r\n")
    assert "Custom: kept" in seen
    assert not any(name.lower() in seen.lower() for name in private)


def test_a_reply_is_streamed(host, keeper):
    with httpx.stream("GET", f"{host.url}/stream", **guest_request(host, keeper.sandbox_id)) as reply:
        assert next(reply.iter_raw()) == b"first"


def test_envd_wants_its_token_and_takes_no_orders_from_clients(host, sandbox):
    options = guest_request(host, sandbox.sandbox_id, 49983, **{"X-Agentenv-Control": "1"})
    assert httpx.get(f"{host.url}/files?path=/etc/passwd", **options).status_code == 401
    assert httpx.post(f"{host.url}/init", json={}, **options).status_code == 403


def test_what_cannot_be_reached_says_why(host, sandbox):
    def refusal(sandbox_id, port):
        reply = httpx.get(host.url, **guest_request(host, sandbox_id, port))
        return reply.status_code, reply.json()["message"]

    assert refusal(sandbox.sandbox_id, 81) == (502, "the sandbox is running, but its port is not open: 81")
    assert refusal(sandbox.sandbox_id, "80/x")[0] == 400
    status, message = refusal("absent", 80)
    assert status == 502
    assert "was not found" in message
