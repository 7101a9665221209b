"""Idempotency keys and groups work through any node."""

import io
import tarfile
import uuid
from types import SimpleNamespace

import pytest
from e2b import Sandbox
from e2b.exceptions import ServiceBusyException

from agentenv_plugins.cluster.placement import preferred_node
from tests.cluster.clients import HERE, create_on, described, pause_and_store, resume_on
from tests.hosts.census import running_vms
from tests.hosts.host import API_KEY
from tests.scenarios.shell import at_once

BASE = {"templateID": "base", "timeout": 3600}


def keyed(key, **headers):
    return {"headers": {"X-API-Key": API_KEY, "Idempotency-Key": key, **headers}}


def test_a_key_is_served_once_whichever_nodes_get_it(cluster, nodes):
    def from_all(path, body, key, **headers):
        replies = at_once(lambda node: node.api("POST", path, body, **keyed(key, **headers)), nodes)
        assert [reply.raise_for_status().json() for reply in replies] == [replies[0].json()] * 3
        return replies[0].json(), sum("Idempotent-Replayed" in reply.headers for reply in replies)

    a, b, c = nodes
    keys = [str(uuid.uuid4()) for _ in range(3)]
    made, replayed = from_all("/sandboxes", BASE, keys[0], **HERE)
    assert (replayed, from_all("/v2/sandboxes", BASE, keys[0])) == (2, (made, 3))
    assert b.api("POST", "/sandboxes", BASE | {"timeout": 5}, **keyed(keys[0])).status_code == 409
    assert b.api("POST", "/sandboxes", BASE, **keyed("x" * 256)).status_code == 400

    path = f"/sandboxes/{made['sandboxID']}"
    (child,), _ = from_all(f"{path}/fork", {"timeout": 3600}, keys[1])
    snapshot, _ = from_all(f"{path}/snapshots", {}, keys[2])
    assert [each["snapshotID"] for each in c.api("GET", "/snapshots").json()] == [snapshot["snapshotID"]]
    assert a.states().keys() == {made["sandboxID"], child["sandbox"]["sandboxID"]}

    moving = SimpleNamespace(sandbox_id=made["sandboxID"])
    pause_and_store(a, moving)
    resume_on(next(node for node in nodes if node.id != made["clientID"]), moving).raise_for_status()
    assert from_all("/sandboxes", BASE, keys[0]) == (made, 3)
    assert from_all(f"{path}/fork", {"timeout": 3600}, keys[1]) == ([child], 3)


@pytest.mark.full
def test_a_retry_through_another_node_waits_for_the_one_that_crashed(cluster, nodes):
    a, b, _ = nodes
    options, slow = keyed(str(uuid.uuid4())), BASE | {"memory": False}

    def crash():
        a.wait(lambda: running_vms(a))
        a.stop_agent(crash=True)

    pinned = {"headers": options["headers"] | {"Agentenv-Node": a.id}}
    first, _ = at_once(lambda step: step(), [lambda: b.api("POST", "/sandboxes", slow, **pinned), crash])
    try:
        assert (first.status_code, b.api("POST", "/sandboxes", slow, **options).status_code) == (503, 503)
    finally:
        a.start_agent()
    cluster.wait_until_whole()
    made = b.api("POST", "/sandboxes", slow, **options).raise_for_status().json()
    assert list(b.states()) == [made["sandboxID"]]


def test_a_group_spans_the_nodes_and_one_that_is_down_is_reported(cluster, nodes):
    def act(node, action):
        report = node.api("POST", f"/groups/{action}", {"metadata": {"run": "7"}}).raise_for_status().json()
        silent = [each["nodeID"] for each in report["unansweredNodes"]]
        assert report["complete"] == (not silent), report
        return {each["sandboxID"]: each["outcome"] for each in report["sandboxes"]}, silent

    a, b, c = nodes
    sandboxes = at_once(lambda node: create_on(node, metadata={"run": "7"}), (a, b))
    on_a, on_b = (each.sandbox_id for each in sandboxes)
    pause_and_store(c, sandboxes[0])
    a.api("POST", "/nodes/self", {"status": "draining"}).raise_for_status()
    try:
        assert act(c, "resume") == ({on_a: "done", on_b: "unchanged"}, [])
    finally:
        a.api("POST", "/nodes/self", {"status": "ready"})
    assert act(a, "pause") == ({on_a: "done", on_b: "done"}, [])
    assert described(a, sandboxes[0], 100)["stored"]
    resume_on(a, sandboxes[0]).raise_for_status()

    b.stop_agent(crash=True)
    try:
        assert [each.sandbox_id for each in Sandbox.list(**c.sdk_options()).next_items()] == [on_a]
        with pytest.raises(ServiceBusyException, match=f"node {b.id} is not answering"):
            Sandbox.list(api_headers={"Agentenv-Complete": "true"}, **c.sdk_options()).next_items()
        listed = c.cli("ls")
        assert (on_a in listed.stdout, f"Warning: node {b.id} is not answering" in listed.stderr) == (True, True)
        assert act(c, "kill") == ({on_a: "done"}, [b.id])
    finally:
        b.start_agent()
    cluster.wait_until_whole()
    assert act(c, "kill") == ({on_b: "done"}, [])


def test_a_context_is_built_by_the_node_that_its_name_hashes_to(nodes):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo("Dockerfile")
        member.size = len(dockerfile := b"FROM base\nENV WHERE=here\n")
        tar.addfile(member, io.BytesIO(dockerfile))
    builder = preferred_node("routed", nodes)
    other = next(node for node in nodes if node is not builder)
    started = other.api("POST", "/templates/contexts?name=routed:v1", content=content.getvalue()).raise_for_status()
    assert started.json()["buildID"].startswith(builder.id)
    path = f"/templates/routed/builds/{started.json()['buildID']}/status"
    other.wait(lambda: other.api("GET", path).json()["status"] in ("ready", "error"), 120)
    assert other.api("GET", path).json()["status"] == "ready"
