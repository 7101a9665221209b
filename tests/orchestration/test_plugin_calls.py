"""What a plugin's operations can do to sandboxes."""

import pytest

from agentenv_host.plugin.errors import CapacityError, ConflictError, DeniedError, InvalidError, NotFoundError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.operations import Call, operation, operations_of
from agentenv_host.plugin.sandbox_api import Connection
from tests.orchestration.api import Api
from tests.orchestration.contents import snapshot_names, view
from tests.orchestration.in_memory.plugin import VETOED

BASE = {"templateID": "base"}


class Siblings:
    @hookimpl
    def agentenv_operations(self, sandboxes):
        self.sandboxes = sandboxes
        return operations_of(self)

    @operation("POST", "/sandboxes/{id}/sibling", status=201)
    async def sibling(self, call: Call) -> Connection:
        return await self.sandboxes.create({"templateID": (await self.sandboxes.get(call.id)).template})


@pytest.fixture
def plugins():
    return [Siblings()]


@pytest.fixture
def sandboxes(sim, plugins):
    assert Api(sim).call("GET", "/health").status == 200
    return plugins[0].sandboxes


def test_a_plugins_create_has_the_reply_of_the_route(sim):
    api = Api(sim)
    first = api.call("POST", "/sandboxes", BASE).body
    second = api.call("POST", f"/sandboxes/{first['sandboxID']}/sibling").body
    _, record = sim.records().values()
    assert second == first | {"sandboxID": record.id, "envdAccessToken": record.access_token}
    assert api.call("POST", "/sandboxes/nosuch/sibling").status == 404


def test_a_plugins_create_is_parsed_reviewed_and_admitted(sim, sandboxes):
    with pytest.raises(InvalidError, match="bad request body: timeout"):
        sim.run(sandboxes.create, BASE | {"timeout": -1})
    with pytest.raises(DeniedError):
        sim.run(sandboxes.create, BASE | {"metadata": VETOED})
    sim.configure("capacity", max_vms=1)
    sim.run(sandboxes.create, {"image": "base"}, cold=True)
    with pytest.raises(CapacityError):
        sim.run(sandboxes.create, BASE)


def test_a_snapshot_is_a_drive_of_a_new_sandbox(sim, sandboxes, sandbox):
    name = sim.run(sandboxes.snapshot, sandbox, memory=False)
    drive = {"driveID": "work", "source": {"image": name}}
    made = sim.run(sandboxes.create, BASE | {"attachedDrives": [drive]})
    sim.run(sandboxes.delete_snapshot, name)
    seen = view(sim).sandboxes
    assert seen[made.sandbox_id].contents.drives == (("/mnt/work", True, seen[sandbox].contents.disk),)
    assert not snapshot_names(sim)


def test_a_plugin_finds_pauses_resumes_and_kills(sim, sandboxes):
    first, _, last = (sim.run(sandboxes.create, BASE | {"metadata": {"run": run}}) for run in "aba")
    sim.run(sandboxes.pause, last.sandbox_id)
    found = [(each.sandbox_id, each.state) for each in sim.run(sandboxes.matching, {"run": "a"})]
    assert found == [(first.sandbox_id, "running"), (last.sandbox_id, "paused")]
    assert sim.run(sandboxes.resume, last.sandbox_id, 60) == last
    with pytest.raises(ConflictError):
        sim.run(sandboxes.resume, last.sandbox_id, 60)
    sim.run(sandboxes.kill, last.sandbox_id)
    with pytest.raises(NotFoundError, match="reason=killed"):
        sim.run(sandboxes.get, last.sandbox_id)
