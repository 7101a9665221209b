"""The children that do not fit on their parent's node start on others, just as they would have there."""

import asyncio
from collections import Counter

import pytest

from agentenv_host.plugin.errors import HostError
from agentenv_host.sandboxes.records import RecordStore
from agentenv_host.vm.admission import Admission
from agentenv_plugins.cluster import shares
from agentenv_plugins.teams.settings import TeamSettings
from tests.orchestration.cluster.members import Fault, until

pytestmark = pytest.mark.slow

BLUE = {"Agentenv-Team": "blue"}


def limit(nodes, *max_vms):
    for node, most in zip(nodes, max_vms, strict=True):
        node.configure("capacity", max_vms=most)


async def fork(node, parent, count, headers=None):
    """The children, and how many failed with each status."""
    outcomes = await node.ok("POST", f"/sandboxes/{parent}/fork", {"count": count, "timeout": 900}, headers)
    assert len(outcomes) == count
    failures = Counter(each["error"]["code"] for each in outcomes if "error" in each)
    return [each["sandbox"] for each in outcomes if "sandbox" in each], failures


async def until_only(nodes, parent, children):
    expected = dict.fromkeys([parent, *(child["sandboxID"] for child in children)], "running")

    def is_so():
        states = {sandbox_id: state for node in nodes for sandbox_id, state in node.states().items()}
        return states == expected and sum(node.vm_count for node in nodes) == len(expected)

    await until(is_so, "only the sandboxes that the client knows of run")


async def test_a_fork_that_fits_uploads_nothing(nodes, store):
    limit(nodes, 4, 9, 9)
    children, _ = await fork(nodes[1], await nodes[0].create(), 3)
    assert [child["clientID"] for child in children] == [nodes[0].id] * 3
    assert not list(store.glob("layers/*"))


@pytest.mark.parametrize("is_paused", [False, True])
async def test_children_elsewhere_are_like_those_beside_their_parent(nodes, is_paused):
    a, b, _ = nodes
    limit(nodes, 3 - is_paused, 3, 3)
    network = {"denyOut": ["0.0.0.0/0"], "allowPublicTraffic": False}
    parent = await a.create(BLUE, metadata={"run": "7"}, envVars={"A": "1"}, network=network, autoPause=True)
    memory = list(a.guest_of(parent).memory)
    if is_paused:
        await a.ok("POST", f"/sandboxes/{parent}/pause")
    children, failures = await fork(b, parent, 8, BLUE)
    assert (failures, [node.vm_count for node in nodes]) == ({}, [3 - is_paused, 3, 3])

    own, alike = ("sandboxID", "clientID", "envdAccessToken", "trafficAccessToken", "startedAt", "endAt"), []
    for child in children:
        (node,) = (each for each in nodes if each.id == child["clientID"])
        guest, described = node.guest_of(child["sandboxID"]), await a.ok("GET", f"/sandboxes/{child['sandboxID']}")
        assert (guest.memory, guest.identity.defaults.environment) == (memory, {"A": "1"})
        assert (guest.identity.vm_id, guest.identity.access_token) == (child["sandboxID"], child["envdAccessToken"])
        assert (child.keys(), child.items() <= described.items()) == (children[0].keys(), True)
        alike.append({key: value for key, value in described.items() if key not in own})
    assert alike == [alike[0] | {"parentID": parent, "metadata": {"run": "7"}}] * 8
    assert len({child[key] for child in children for key in ("envdAccessToken", "trafficAccessToken")}) == 16
    assert [len(await a.ok("GET", "/v2/sandboxes", None, team)) for team in (BLUE, {})] == [9, 0]


async def test_those_that_fit_nowhere_are_refused(nodes):
    limit(nodes, 1, 2, 1)
    children, failures = await fork(nodes[0], parent := await nodes[0].create(), 5)
    assert (len(children), failures) == (3, {429: 2})
    await until_only(nodes, parent, children)


async def test_a_child_whose_room_has_gone_does_not_queue_for_it(nodes, monkeypatch):
    monkeypatch.setattr(Admission, "room_for", lambda self, claim, most: most)
    limit(nodes, 2, 2, 2)
    parent = await nodes[0].create()
    for node in nodes:
        node.configure("capacity", max_wait_s=3600)
    children, failures = await fork(nodes[0], parent, 5)
    assert not failures
    await until_only(nodes, parent, children)


async def test_a_quota_counts_the_children_on_all_nodes(nodes):
    limit(nodes, 2, 2, 9)
    for node in nodes:
        node.config.tables["teams"] = TeamSettings.model_validate({"quotas": {"blue": {"sandboxes": 6}}})
    children, failures = await fork(nodes[0], await nodes[0].create(BLUE), 8, BLUE)
    assert (len(children), failures) == (5, {429: 3})


async def test_a_child_is_reviewed_once_on_the_node_that_has_room_for_it(nodes):
    a, b, c = nodes
    limit(nodes, 2, 2, 1)
    await c.create()
    b.plugin.denies_all = True
    children, failures = await fork(a, await a.create(), 3)
    assert (len(children), failures) == (1, {403: 2})
    assert [sum(each.action == "fork" for each in node.plugin.proposals) for node in nodes] == [1, 2, 0]


async def test_each_child_gets_a_copy_of_a_writable_volume_and_shares_a_read_only_one(nodes):
    a, b, c = nodes
    for name in ("written", "read"):
        await a.ok("POST", "/volumes", {"name": name, "sizeMB": 16})
    mounts = [{"name": name, "path": f"/mnt/{name}", "readOnly": name == "read"} for name in ("written", "read")]
    parent = await a.create(volumeMounts=mounts)
    limit(nodes, 1, 1, 1)
    children, _ = await fork(a, parent, 2)
    for node in (b, c):
        (child,) = node.states()
        assert node.guest_of(child).mounted() == a.guest_of(parent).mounted()
        described = await a.ok("GET", f"/sandboxes/{child}")
        assert {each["name"] for each in described["volumeMounts"]} == {"read", f"written-{child}"}
    names = {each["name"] for each in await a.ok("GET", "/volumes")}
    assert names == {"read", "written", *(f"written-{child['sandboxID']}" for child in children)}


async def test_a_repeated_key_gets_the_same_children_through_any_node(nodes):
    limit(nodes, 2, 2, 2)
    parent = await nodes[0].create()
    first, *repeats = await asyncio.gather(*(fork(node, parent, 4, {"Idempotency-Key": "k"}) for node in nodes))
    assert (len(first[0]), repeats) == (4, [first] * 2)
    await until_only(nodes, parent, first[0])


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("path", [shares.OFFER, shares.OUTCOMES, shares.COMMIT])
async def test_no_child_is_leaked_by_a_node_that_breaks_off(nodes, path, is_served):
    a, b, _ = nodes
    limit(nodes, 1, 2, 2)
    b.faults.append(Fault(path, is_served))
    children, failures = await fork(a, parent := await a.create(), 4)
    assert (len(children), failures) == (2, {503 if path == shares.COMMIT else 429: 2})
    await until_only(nodes, parent, children)


async def test_the_share_of_a_node_that_cannot_start_it_goes_to_the_next(nodes):
    a, b, c = nodes
    limit(nodes, 1, 9, 9)
    await c.create()  # so that it is asked last
    b.host.calls.failing.add("vmm.restore")
    children, _ = await fork(a, await a.create(), 3)
    assert ([child["clientID"] for child in children], b.states()) == ([c.id] * 3, {})
    assert b.host.calls.count("vmm.restore") == 3


async def test_all_are_undone_if_the_parents_node_fails_before_its_commit(nodes, monkeypatch):
    async def save_unless_children(self, *records, **options):
        if any(record.parent_id for record in records):
            counts.append([node.vm_count for node in nodes])
            raise HostError("the disk is full")
        await save(self, *records, **options)

    limit(nodes, 2, 2, 2)
    parent, save, counts = await nodes[0].create(), RecordStore.save, []
    monkeypatch.setattr(RecordStore, "save", save_unless_children)
    assert (await nodes[0].call("POST", f"/sandboxes/{parent}/fork", {"count": 5})).status == 500
    await until_only(nodes, parent, [])
    assert counts == [[2, 2, 2]]


async def test_without_the_store_the_children_that_fit_still_start(nodes, store):
    limit(nodes, 2, 9, 9)
    parent = await nodes[0].create()
    (store / "drafts").rmdir()  # as when the folder is not mounted
    children, failures = await fork(nodes[0], parent, 3)
    (store / "drafts").mkdir()
    assert (len(children), failures) == (1, {429: 2})
