"""Removing a node loses nothing that it had stored, leaks nothing, and is noticed by that node if it comes back."""

import asyncio
import socket
import sqlite3
from contextlib import AsyncExitStack, closing

import pytest

from agentenv_host.cluster.pins import Pins
from agentenv_host.plugin.errors import UnavailableError
from tests.hosts.host import TIMEOUT_SCALE
from tests.orchestration.cluster.members import Member, until

pytestmark = pytest.mark.slow

HERE = {"Agentenv-Node": "self"}
MOUNT = [{"name": "data", "path": "/mnt/data"}]


@pytest.fixture
def lost_after_s():
    return round(3 * TIMEOUT_SCALE)


class Leaver(Member):
    """It can be stopped, and started again on the same home."""

    is_set_up = False

    async def _set_up(self):
        if not self.is_set_up:
            await super()._set_up()
            self.is_set_up = True

    async def start(self):
        if self.is_set_up:
            self._listener = socket.create_server(self._address)
        self._address, self._exit = self._listener.getsockname(), AsyncExitStack()
        await self._exit.enter_async_context(self.running())

    async def stop(self):
        await self._exit.aclose()

    async def vanish(self, others):
        await self.stop()
        await until(lambda: all(each.agent.providers.cluster.nodes.is_lost(self.id) for each in others), "it is lost")


@pytest.fixture
async def leaver(nodes, folder, store, cluster_settings):
    await (leaver := Leaver(folder / "leaver", store, cluster_settings)).start()
    leaver.configure("store", upload_paused_after_s=3600)
    await until(lambda: all(leaver.id in each.agent.providers.cluster.nodes.ids() for each in nodes), "it has joined")
    yield leaver
    await leaver.stop()


async def stored(node, path):
    assert (await node.ok("GET", f"{path}?waitForStored=20"))["stored"]


async def snapshot_of(node, sandbox_id, name):
    await node.ok("POST", f"/sandboxes/{sandbox_id}/snapshots", {"name": name})
    await stored(node, f"/snapshots/{name}")


async def collect(nodes):
    for node in nodes:
        await node.agent.node.collect_garbage(emptying_cache=True)
    await asyncio.sleep(0.2)


async def until_empty(nodes, store):
    """No node here has uploaded layers of its own, which it would keep."""

    async def is_empty():
        await collect(nodes)
        return not any(path.is_file() for name in ("manifests", "layers", "pins") for path in (store / name).rglob("*"))

    await until(is_empty, "the store is empty")


async def started_from(node, template, **fields):
    body = {"templateID": template, "timeout": 3600} | fields
    return (await node.ok("POST", "/sandboxes", body, HERE))["sandboxID"]


async def test_what_it_had_stored_is_kept_the_rest_ends_and_nothing_is_leaked(nodes, leaver, store):
    a, b, c = nodes
    await leaver.ok("POST", "/volumes", {"name": "data", "sizeMB": 16})
    writer = await leaver.create(volumeMounts=MOUNT)
    on_volume = leaver.guest_of(writer).mounted()[1][2]
    await leaver.ok("DELETE", f"/sandboxes/{writer}")
    with closing(sqlite3.connect(leaver.config.agent.home / "state.db")) as db:
        await until(lambda: not db.execute("SELECT * FROM unsent_snapshots").fetchall(), "the volume is stored")
    running, paused, unstored = [await leaver.create() for _ in range(3)]
    memory = {each: [*leaver.guest_of(each).memory] for each in (running, paused)}
    await snapshot_of(leaver, running, "mark")
    for each in (paused, unstored):
        await leaver.ok("POST", f"/sandboxes/{each}/pause", {})
    await stored(leaver, f"/sandboxes/{paused}")
    leaver.host.calls.slow_s["storage.export_layer"] = 3600
    leaver.guest_of(running).write(1, 7)
    await leaver.ok("POST", f"/sandboxes/{running}/snapshots", {"name": "unsent"})
    await leaver.vanish(nodes)

    done = await a.ok("DELETE", f"/nodes/{leaver.id}")
    assert (done["endedSandboxes"] >= 1, done["unstoredTemplates"]) == (True, ["unsent:default"])
    assert done["freedPins"] > 0
    assert not list(store.glob(f"pins/*/*/{leaver.id}-*"))
    again = await b.ok("DELETE", f"/nodes/{leaver.id}")
    assert again == done | {"movedSandboxes": 0, "endedSandboxes": 0, "freedPins": 0}
    for each in (running, unstored):
        assert (await c.ok("GET", f"/sandboxes/{each}/ending"))["reason"] == "node_lost"
    await until(lambda: leaver.id not in c.agent.providers.cluster.nodes.ids(), "lists no longer miss it")

    await collect(nodes)
    await c.ok("POST", f"/sandboxes/{paused}/resume", {"timeout": 3600}, HERE)
    clone, reader = await started_from(c, "mark"), await started_from(c, "base", volumeMounts=MOUNT)
    assert [c.guest_of(each).memory for each in (clone, paused)] == list(memory.values())
    assert c.guest_of(reader).mounted()[1][2] == on_volume

    for each in (paused, clone, reader):
        await c.ok("DELETE", f"/sandboxes/{each}")
    for name in ("mark", "unsent"):
        await b.ok("DELETE", f"/templates/{name}")


async def test_an_inherited_snapshot_goes_with_its_name_and_a_failed_removal_can_be_repeated(
    nodes, leaver, store, monkeypatch
):
    def fail(*_):
        raise UnavailableError("the store is down")

    a, b, _ = nodes
    await snapshot_of(leaver, await leaver.create(), "mark")
    await leaver.vanish(nodes)
    (store / "layers/sha256-00-1").write_text("which it had unpinned, and not yet swept")
    before = set(store.glob("pins/*/*/*"))
    with monkeypatch.context() as patch:
        patch.setattr(type(a.agent.providers.store), "get", fail)
        assert (await a.call("DELETE", f"/nodes/{leaver.id}")).status == 503
    assert before <= set(store.glob("pins/*/*/*"))
    with monkeypatch.context() as patch:
        patch.setattr(Pins, "_sweep", fail)
        assert (await a.call("DELETE", f"/nodes/{leaver.id}")).status == 503
    await b.ok("DELETE", f"/nodes/{leaver.id}")
    await collect(nodes)
    await stored(b, "/snapshots/mark")
    await b.ok("DELETE", "/templates/mark")
    await until_empty(nodes, store)


async def test_a_removed_node_that_comes_back_uploads_again_what_was_collected(nodes, leaver, store):
    a, b, _ = nodes
    await snapshot_of(leaver, ended := await leaver.create(), "before")
    await leaver.vanish(nodes)
    await b.ok("DELETE", "/templates/before")
    await a.ok("DELETE", f"/nodes/{leaver.id}")
    await until_empty(nodes, store)

    await leaver.start()
    await until(lambda: not leaver.states() and not a.agent.providers.cluster.nodes.is_lost(leaver.id), "it is back")
    assert (await leaver.ok("GET", f"/sandboxes/{ended}/ending"))["reason"] == "node_lost"
    sandbox_id = await leaver.create()  # on the layers of `base`, which it had uploaded before
    memory = [*leaver.guest_of(sandbox_id).memory]
    await leaver.ok("POST", f"/sandboxes/{sandbox_id}/pause", {})
    await b.ok("POST", f"/sandboxes/{sandbox_id}/resume", {"timeout": 3600}, HERE)
    assert b.guest_of(sandbox_id).memory == memory
    await until(lambda: not leaver.states(), "it has let go")
    await collect([leaver])
    await until(lambda: not list(store.glob(f"pins/manifests/*/{leaver.id}-*")), "it has unpinned the sandbox")


async def test_a_member_and_an_unknown_id_are_refused(nodes):
    a, b, _ = nodes
    await until(lambda: a.agent.providers.cluster.nodes.is_lost("00000000"), "it has been a member for long enough")
    for node_id, status in (("self", 409), (a.id, 409), (b.id, 409), ("00000000", 404), ("..%2Fid", 404)):
        assert (await a.call("DELETE", f"/nodes/{node_id}")).status == status


async def test_a_create_that_names_a_lost_node_is_refused_and_told_how_to_go_on(nodes, leaver):
    await leaver.vanish(nodes)
    answer = await nodes[0].call("POST", "/sandboxes", {"templateID": "base"}, {"Agentenv-Node": leaver.id})
    assert (answer.status, "if that node is down, leave the header out" in answer.body["message"]) == (400, True)
    assert [each.vm_count for each in nodes] == [0, 0, 0]
