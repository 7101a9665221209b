"""`https_ports` and `expose_localhost_ports`, through the SDK."""

import httpx
import pytest

from tests.hosts.keeper import guest_request
from tests.scenarios.shell import run
from tests.scenarios.tls_in_guest import serve_tls

pytestmark = pytest.mark.full_in_lab


def get(host, sandbox, port, path="/memory"):
    return httpx.get(host.url + path, **guest_request(host, sandbox.sandbox_id, port))


def test_https_ports_are_reached_by_tls_also_in_a_fork(host):
    sandbox = host.create(network={"https_ports": [8443, 8444], "expose_localhost_ports": True})
    serve_tls(sandbox)
    (child,) = sandbox.fork(timeout=3600)
    assert [get(host, each, port).text for each in (sandbox, child) for port in (8443, 8444)] == ["by TLS"] * 4
    shown = child.get_info().network
    assert (shown["https_ports"], shown["expose_localhost_ports"]) == ([8443, 8444], True)

    for fields in ({"httpsPorts": [1]}, {"exposeLocalhostPorts": False}):
        refusal = host.api("PUT", f"/sandboxes/{child.sandbox_id}/network", fields)
        assert (refusal.status_code, "only a create" in refusal.text) == (400, True)
    host.api("PUT", f"/sandboxes/{child.sandbox_id}/network", {"httpsPorts": []}).raise_for_status()
    assert get(host, child, 8443).text == "by TLS"
    refusal = host.api("POST", "/sandboxes", {"templateID": "base", "network": {"httpsPorts": [49983]}})
    assert (refusal.status_code, "envd's port" in refusal.text) == (400, True)


def test_a_closed_loopback_stays_closed_though_its_snapshots_was_exposed(host, sandbox, keeper):
    assert get(host, sandbox, 8001).status_code == 200
    listening = run(sandbox, "ss -Hltn").splitlines()
    (relay,) = {int(line.split()[3].rpartition(":")[2]) for line in listening} - {8000, 8001, 8002, 49983}
    assert get(host, sandbox, relay).status_code == 200
    snapshot = sandbox.create_snapshot().snapshot_id

    closed = host.create(snapshot, network={"expose_localhost_ports": False})
    assert closed.get_info().network["expose_localhost_ports"] is False
    for _ in range(2):
        assert [get(host, closed, port).status_code for port in (8000, 8001, 8002, relay)] == [200, 502, 502, 502]
        assert run(closed, "curl -s localhost:8001/memory") == "[]"
        host.api("POST", f"/sandboxes/{closed.sandbox_id}/rollback", {"snapshotID": snapshot}).raise_for_status()
    closed.kill()
    assert get(host, host.create(snapshot, network={"expose_localhost_ports": None}), 8002).status_code == 200
