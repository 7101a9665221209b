"""Any node serves the whole API and proxy."""

import json
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxException, Template
from websockets.sync.client import connect

from tests.cluster.clients import HERE, create_on, described, kept_on, through, verify
from tests.hosts.balancer import round_robin
from tests.hosts.cluster import PORT
from tests.hosts.host import API_KEY
from tests.hosts.keeper import guest_request
from tests.hosts.plugins import installed
from tests.scenarios.shell import at_once, run
from tests.scenarios.tls_in_guest import serve_tls


def test_creates_spread_over_the_nodes_and_every_list_has_them_all(cluster, nodes, count, record_property):
    a, b, c = nodes
    with a.configured(agent={"timeout_scale": 40 * a.scale}):  # placement leaves out a node that answers late
        cluster.wait_until_whole()
        made = [a.create() for _ in range(count(3, 6))] + at_once(lambda _: a.create(), range(count(3, 6)))
    cluster.wait_until_whole()
    record_property("sandboxes on each node", spread := cluster.vms())
    assert min(spread) >= len(made) / 6

    ids, pages = [sandbox.sandbox_id for sandbox in made], Sandbox.list(limit=4, **b.sdk_options())
    listed = []
    while pages.has_next:
        listed += pages.next_items()
    assert sorted(item.sandbox_id for item in listed) == sorted(ids)
    assert [item.started_at for item in listed] == sorted((item.started_at for item in listed), reverse=True)
    by_node, token = [], ""
    while token is not None:
        reply = b.api("GET", "/v2/sandboxes", params={"order": "node", "limit": 4, "nextToken": token})
        by_node += [(item["clientID"], item["sandboxID"]) for item in reply.raise_for_status().json()]
        token = reply.headers.get("X-Next-Token")
    assert sorted(sandbox_id for _, sandbox_id in by_node) == sorted(ids)
    assert by_node == sorted(by_node, key=lambda pair: pair[0])
    counts = {node["id"]: node["sandboxCount"] for node in json.loads(c.agentenv("nodes", "--json"))}
    assert counts == Counter(described(c, sandbox)["clientID"] for sandbox in made)
    assert c.api("GET", f"/nodes/{b.id}").json()["id"] == b.id

    c.agentenv("kill", *ids)
    assert {item["sandboxID"] for item in b.api("GET", f"/endings?limit={len(ids)}").json()} == set(ids)
    assert {event["sandboxID"] for event in a.api("GET", "/events").json() if event["ending"]} >= set(ids)


@pytest.mark.full
def test_a_sandboxs_port_settings_hold_through_a_second_node(nodes):
    a, b, _ = nodes
    sandbox = create_on(a, network={"https_ports": [8443, 8444], "expose_localhost_ports": False})
    serve_tls(sandbox)
    exposed, closed = (httpx.get(b.url, **guest_request(b, sandbox.sandbox_id, port)) for port in (8443, 8444))
    assert (exposed.text, closed.status_code) == ("by TLS", 502)


def test_streams_websockets_signed_urls_and_tokens_cross_a_second_node(nodes):
    a, b, _ = nodes
    sandbox, _ = kept_on(a)
    by_b = through(b, sandbox)
    by_b.files.write("big", data := bytes(range(256)) * 8192)
    assert httpx.get(by_b.download_url("big"), trust_env=False, timeout=120 * b.scale).content == data
    assert (
        httpx.get(by_b.download_url("big").replace("big", "other"), trust_env=False, timeout=120 * b.scale).status_code
        == 401
    )

    headers = guest_request(b, sandbox.sandbox_id)["headers"]
    with connect(b.url.replace("http", "ws") + "/websocket", additional_headers=headers, proxy=None) as socket:
        assert socket.recv() == "hi"
        socket.send("there and back")
        assert socket.recv() == "there and back"
    seen = httpx.get(f"{b.url}/echo", **guest_request(b, sandbox.sandbox_id, **{"X-API-Key": API_KEY, "X-Own": "1"}))
    assert "x-own" in seen.text.lower()
    assert not any(secret in seen.text.lower() for secret in ("agentenv-peer", API_KEY))

    private = create_on(a, network={"allow_public_traffic": False})
    assert httpx.get(b.url, **guest_request(b, private.sandbox_id)).status_code == 403
    under_way = by_b.commands.run("sleep infinity", background=True, timeout=0)
    sandbox.kill()
    for attempt in (under_way.wait, lambda: run(by_b, "true")):
        with pytest.raises(SandboxException, match="reason=killed"):
            attempt()


def test_a_snapshot_works_at_once_on_every_node_and_says_when_it_is_stored(nodes):
    a, b, c = nodes
    sandbox, keeper = kept_on(a)
    through(b, sandbox).create_snapshot("mark")
    verify(keeper, b, create_on(c, "mark").sandbox_id)
    assert [node.api("GET", f"/snapshots/mark?waitForStored={60 * node.scale}").json()["stored"] for node in nodes] == [
        True
    ] * 3
    body = {"templateID": "mark", "metadata": {"run": "7"}}
    labelled = a.api("POST", "/sandboxes", body, headers={"X-API-Key": API_KEY, **HERE}).json()
    a.agentenv("snapshot", "create", labelled["sandboxID"], "--name", "labelled", "--disk-only")
    assert c.agentenv("snapshot", "prune", "--metadata", "run=7") == "labelled:default\n"
    assert c.api("GET", "/builds?statuses=building").json() == []
    b.agentenv("snapshot", "rm", "mark")
    assert [node.api("POST", "/sandboxes", {"templateID": "mark"}).status_code for node in nodes] == [404] * 3


@pytest.mark.full
def test_a_template_that_is_built_behind_a_load_balancer_starts_on_every_node(nodes, tmp_path):
    (tmp_path / "page").write_text("copied")
    template = Template(file_context_path=tmp_path).from_template("base").copy("page", "/page").run_cmd("id -un >~/by")
    with round_robin([node.url for node in nodes]) as url:
        options = nodes[0].sdk_options() | {"api_url": url, "sandbox_url": url}
        Template.build(template, "site", cpu_count=1, memory_mb=512, **options)
        assert run(Sandbox.create("site", **options), "cat /page") == "copied"
    assert at_once(lambda node: run(create_on(node, "site"), "cat /page by"), nodes) == ["copieduser\n"] * 3
    for node in nodes:
        assert "site" in node.templates()
        assert " site " in node.agentenv("template", "builds", "--all")
        assert "id -un" in node.agentenv("template", "logs", "site")


def test_only_a_node_with_the_secret_is_taken_for_one(nodes):
    a, b, _ = nodes
    url, forged = f"http://{a.address}:{PORT}/cluster/candidacy", f"1 {int(time.time())} {'0' * 64}"
    script = "import httpx, sys; print(httpx.post(sys.argv[1], headers=dict([sys.argv[2:]])).status_code)"
    assert b.run("python3", "-c", script, url, "Agentenv-Peer", forged) == "401\n"
    assert b.run("python3", "-c", script, url, "X-API-Key", API_KEY) == "404\n"

    # The second node drops the header that made this a request for a guest.
    smuggled = {"E2b-Sandbox-Id": create_on(a).sandbox_id, "Connection": "E2b-Sandbox-Id"}
    assert b.api("GET", "/v2/sandboxes", headers=smuggled).status_code == 401
    assert b.api("POST", "/sandboxes", content=rb'{"templateID": "\ud800"}').status_code == 400


@pytest.mark.full
def test_a_node_with_another_secret_is_refused(nodes):
    a, b, _ = nodes
    sandbox = create_on(a)
    with b.configured(cluster={"secret": "not what the others have"}):
        assert "does not accept this node's proof" in b.refusal("inspect", sandbox.sandbox_id)


@pytest.mark.full
def test_hook_place_replaces_the_ranking_and_a_refusal_leads_to_the_next(cluster, nodes):
    a, b, c = nodes
    patient = {"timeout_scale": 40 * a.scale}  # a node that answers a quarter of a second late is not ranked
    with installed(a, Path(__file__).with_name("by_address.py"), agent=patient):
        cluster.wait_until_whole()
        assert [described(a, a.create())["clientID"] for _ in range(2)] == [c.id] * 2
        with installed(c, Path(__file__).parents[1] / "scenarios/plugins/probe.py", probe={"most": 0}):
            cluster.wait_until_whole()
            assert described(a, a.create())["clientID"] == b.id
            headers = {"X-API-Key": API_KEY, **HERE}
            assert c.api("POST", "/sandboxes", {"templateID": "base"}, headers=headers).status_code == 429
