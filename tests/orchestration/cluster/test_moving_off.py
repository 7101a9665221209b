"""A drain moves running sandboxes, and their clients never find them paused."""

import asyncio
from contextlib import asynccontextmanager
from datetime import datetime

import pytest

from agentenv_host.cluster.node import ThisNode
from agentenv_host.sandboxes import drain as core
from agentenv_host.sandboxes.capture import hibernate
from agentenv_plugins.teams.settings import TeamSettings
from tests.orchestration.cluster.members import current_host, until

pytestmark = pytest.mark.slow


def drain(node):
    return asyncio.create_task(node.call("POST", "/nodes/self", {"status": "draining"}))


def owner_of(nodes, sandbox_id):
    (owner,) = (node for node in nodes if node.states().get(sandbox_id) == "running")
    return owner


def refuse_despite_room(node):
    """It says that it has room, and then has none."""
    node.agent.node.admission.lack = lambda claim: None
    node.configure("capacity", min_free_disk_mib=1 << 40)


@asynccontextmanager
async def guest_request(nodes, node, sandbox_id):
    """Routes it as the nodes' proxies do."""
    proof = ""
    while peer := await node.agent.router.peer_for(sandbox_id, "GET", "/", proof):
        node, proof = next(each for each in nodes if each.url == peer.url), peer.proof
    current_host.set(node.host)
    async with node.agent.router.route(sandbox_id) as route:
        yield node, route


@pytest.mark.parametrize("first_refuses", [False, True])
async def test_requests_through_every_node_wait_and_are_served_by_the_new_one(nodes, first_refuses):
    async def ask_the_api(node):
        while not draining.done():
            assert (await node.ok("GET", f"/sandboxes/{sandbox_id}"))["state"] == "running"

    async def connect(node):
        while not draining.done():
            assert (await node.call("POST", f"/sandboxes/{sandbox_id}/connect", {"timeout": 10})).status == 200

    async def write_to_the_guest(node):
        while not draining.done():
            async with guest_request(nodes, node, sandbox_id) as (owner, _):
                guest = owner.guest_of(sandbox_id)
                await until(lambda: not guest.is_frozen, "its capture is over")  # noqa: B023
                guest.write(2, guest.memory[2] + 1)
                written.append(owner)
            await asyncio.sleep(0.005)

    a, b, c = nodes
    sandbox_id, written = await a.create(), []
    before, end_at = a.guest_of(sandbox_id).memory[2], (await a.ok("GET", f"/sandboxes/{sandbox_id}"))["endAt"]
    await c.create()  # so that it is asked last
    if first_refuses:
        refuse_despite_room(b)
    for node in (b, c):
        node.host.calls.slow_s["storage.import_layer"] = node.host.calls.slow_s["envd.greet"] = 0.3
    draining = drain(a)
    await asyncio.gather(*(client(node) for client in (ask_the_api, connect, write_to_the_guest) for node in nodes))

    assert draining.result().status == 200, draining.result().body
    assert (owner := owner_of(nodes, sandbox_id)) is (c if first_refuses else b)
    assert (set(written), owner.guest_of(sandbox_id).memory[2]) == ({a, owner}, before + len(written))
    later = (await a.ok("GET", f"/sandboxes/{sandbox_id}"))["endAt"]
    assert 0 <= (datetime.fromisoformat(later) - datetime.fromisoformat(end_at)).total_seconds() < 600


async def test_those_that_wait_for_their_turn_run_on_and_each_is_uploaded_before_its_pause(nodes, monkeypatch):
    async def resume_when_let(self, *arguments):
        arrived.append(arguments)
        await may_resume.wait()
        await resume(self, *arguments)

    a, b, _ = nodes
    ids = [await a.create() for _ in range(core.PARALLEL_MOVES + 2)]
    memories = {each: list(a.guest_of(each).memory) for each in ids}
    async with a.agent.node.registry.locked(ids[-1]) as sandbox:
        await hibernate(sandbox, "it was idle")
    a.host.calls.made.clear()
    arrived, may_resume, resume = [], asyncio.Event(), ThisNode.resume_moved
    monkeypatch.setattr(ThisNode, "resume_moved", resume_when_let)
    draining = drain(a)
    try:
        await until(lambda: len(arrived) == core.PARALLEL_MOVES, "the first are about to resume")
        assert [a.states()[each] for each in ids[-2:]] == ["running", "hibernated"]
        async with guest_request(nodes, b, ids[-1]) as (owner, _):
            assert owner is a
        operations = [operation for operation, _ in a.host.calls.made]
        assert operations.index("store") < operations.index("pause")
    finally:
        may_resume.set()
    assert (await draining).status == 200
    assert ({each: owner_of(nodes, each).guest_of(each).memory for each in ids}, a.vm_count) == (memories, 0)


async def test_a_clients_resume_that_one_node_refuses_goes_to_the_next(nodes):
    a, b, c = nodes
    await a.ok("POST", f"/sandboxes/{(sandbox_id := await a.create())}/pause")
    await a.ok("GET", f"/sandboxes/{sandbox_id}?waitForStored=60")
    await c.create()  # so that it is asked last
    refuse_despite_room(b)
    a.configure("capacity", min_free_disk_mib=1 << 40)
    assert (await a.ok("POST", f"/sandboxes/{sandbox_id}/resume"))["clientID"] == c.id
    assert b.host.calls.count("storage.import_layer")


@pytest.mark.parametrize("finishes", [True, False])
async def test_an_open_request_has_some_time_to_finish(nodes, finishes):
    a = nodes[0]
    a.configure("sandboxes", drain_grace_s=30 if finishes else 0.1)
    async with guest_request(nodes, a, sandbox_id := await a.create()) as (_, route):
        revoked, draining = a.agent.router.next_transition(sandbox_id), drain(a)
        if finishes:
            await revoked  # by the capture, and then by the wait
            await until(lambda: a.states()[sandbox_id] == "running", "it has been captured")
            await a.agent.router.next_transition(sandbox_id)
            await asyncio.sleep(0.3)
            assert not route.ended.done()
        else:
            assert "it is moving to another node" in await route.ended
    assert (await draining).status == 200
    assert owner_of(nodes, sandbox_id) is not a


async def test_a_team_at_its_quota_is_moved_all_the_same(nodes):
    sandbox_id = await nodes[0].create({"Agentenv-Team": "blue"})
    for node in nodes:
        node.config.tables["teams"] = TeamSettings.model_validate({"quotas": {"blue": {"memory_mib": 1}}})
    assert (await drain(nodes[0])).status == 200
    assert owner_of(nodes, sandbox_id) is not nodes[0]


async def test_one_that_no_node_will_take_is_reported_and_found_paused(nodes):
    a, b, c = nodes
    sandbox_id = await a.create()
    for node in (b, c):
        node.configure("capacity", min_free_disk_mib=1 << 40)
    answer = await drain(a)
    assert (answer.status, f"1 of 1 sandboxes are not drained; {sandbox_id} stays" in answer.body["message"]) == (
        500,
        True,
    )
    assert [(await node.ok("GET", f"/sandboxes/{sandbox_id}"))["state"] for node in nodes] == ["paused"] * 3


@pytest.mark.parametrize("trouble", ["no time", "no store"])
async def test_what_cannot_move_while_it_runs_is_paused_and_moves_later(nodes, store, trouble):
    a = nodes[0]
    running, paused = await a.create(), await a.create()
    a.configure("sandboxes", drain_moving_s=0 if trouble == "no time" else 600)
    (store / "drafts").rmdir()  # as when the folder is not mounted
    await a.ok("POST", f"/sandboxes/{paused}/pause")
    draining = drain(a)
    await until(lambda: a.states()[running] == "paused", "it is paused")
    (store / "drafts").mkdir()
    assert (await draining).status == 200
    described = [await a.ok("GET", f"/sandboxes/{each}") for each in (running, paused)]
    assert [(each["state"], each["clientID"] != a.id) for each in described] == [("running", True), ("paused", True)]
