"""Whatever a test has done, its sandboxes can then be killed, and leave nothing on a node, in etcd or in the store."""

import logging
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from agentenv_host.state.ids import new_id
from agentenv_host.vm import launcher
from agentenv_plugins.cluster import forks, shares
from agentenv_plugins.volumes import hooks as volumes
from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.services import etcd_on_loopback
from tests.orchestration.cluster.members import Member, current_host, until
from tests.orchestration.in_memory.envd import InMemoryEnvd
from tests.orchestration.in_memory.state import HostState
from tests.orchestration.seams import redirect_core


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    with etcd_on_loopback(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def store(folder):
    (store := folder / "store").mkdir()
    return store


@pytest.fixture
def lost_after_s():
    return round(30 * TIMEOUT_SCALE)


@pytest.fixture
def cluster_settings(etcd, folder, lost_after_s):
    own = {"name": new_id() + folder.name[3:].replace("_", ""), "secret": "known to all the nodes"}
    return etcd.settings | own | {"lost_after_s": lost_after_s}


@pytest.fixture
async def nodes(cluster_settings, folder, store, monkeypatch, caplog):
    async def is_whole():
        return all([len(await node.ok("GET", "/nodes")) == len(nodes) for node in nodes])

    async def is_collected():
        for node in nodes:
            await node.agent.node.collect_garbage(emptying_cache=True)
        return not list(store.glob("manifests/*"))

    redirect_core(monkeypatch, HostState(), folder / "run")
    monkeypatch.setattr(launcher, "EnvdClient", lambda socket, *_: InMemoryEnvd(current_host.get(), socket))
    monkeypatch.setattr(shares, "POLL_S", 0.05)
    monkeypatch.setattr(forks, "RETRY_S", 0.05)
    monkeypatch.setattr(volumes, "RECONCILE_S", 0.5)
    async with AsyncExitStack() as undo:
        members = [Member(folder / name, store, cluster_settings) for name in "abc"]
        nodes = [await undo.enter_async_context(member.running()) for member in members]
        await until(is_whole, "each node knows all")
        yield nodes
        assert not any(node.faults for node in nodes), "a fault has not fired"
        for node in nodes:
            node.host.calls.failing.clear()
            for sandbox_id in node.states():
                await node.call("DELETE", f"/sandboxes/{sandbox_id}")
        for volume in await nodes[0].ok("GET", "/volumes"):
            await nodes[0].ok("DELETE", f"/volumes/{volume['volumeID']}")
        await until(lambda: not any(node.states() or node.vm_count for node in nodes), "no sandbox is left")
        await until(is_collected, "the store has no snapshot")
        assert [node.host.misuses for node in nodes] == [[]] * len(nodes)
    bugs = [each for each in caplog.get_records("call") if each.exc_info and each.name.startswith("agentenv")]
    assert not bugs, logging.Formatter().format(bugs[0])
