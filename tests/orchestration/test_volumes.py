"""Who may mount a volume, and what it holds after each thing that can happen to its sandbox."""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

from agentenv_host.plugin.supervisor import Exit
from agentenv_host.sandboxes.registry import RETRY_S
from agentenv_host.state.database import Database
from agentenv_plugins.teams import hooks as teams
from agentenv_plugins.volumes import hooks
from tests.orchestration.api import Api
from tests.orchestration.census import assert_all_accounted_for, wait_for_retries
from tests.orchestration.contents import contents_of, write
from tests.orchestration.in_memory.calls import INJECTED, Fault, Kind, can_happen
from tests.orchestration.operations import Fork, Kill, Pause, Resume, Snapshot
from tests.orchestration.simulation import CrashedError, simulation


class Client:
    def __init__(self, sim):
        self.sim, self.call = sim, Api(sim).call

    def make(self, name="data", **fields):
        answer = self.call("POST", "/volumes", {"name": name} | (fields or {"sizeMB": 16}))
        assert answer.status == 201, answer.body
        return answer.body["volumeID"]

    def volumes(self):
        return {each["name"]: each for each in self.call("GET", "/volumes").body}

    def try_mount(self, *names, read_only=False, **fields):
        mounts = [{"name": name, "path": f"/mnt/{name}", "readOnly": read_only} for name in names or ["data"]]
        return self.call("POST", "/sandboxes", {"templateID": "base", "timeout": 9000, "volumeMounts": mounts} | fields)

    def mount(self, *names, **options):
        answer = self.try_mount(*names, **options)
        assert answer.status == 201, answer.body
        return answer.body["sandboxID"]

    def write(self, sandbox_id):
        return write(self.sim, sandbox_id).drives[0][2]

    def held_by(self, name="data"):
        """As a new reader finds it, after a collection."""
        self.sim.run(self.sim.agent.node.collect_garbage, emptying_cache=False)
        values = contents_of(self.sim, reader := self.mount(name, read_only=True)).drives[0][2]
        self.sim.do(Kill(reader))
        return values

    def clear(self):
        for sandbox_id in self.sim.records():
            self.sim.do(Kill(sandbox_id))
        for volume in self.volumes().values():
            assert self.call("DELETE", f"/volumes/{volume['volumeID']}").status == 204
        for table in ("kept_snapshots", "volume_notes"):
            assert self.sim.database.execute(f"SELECT * FROM {table}").fetchall() == []


@pytest.fixture
def plugins():
    return [SimpleNamespace(**vars(hooks)), teams]  # plugins are named after their types


@pytest.fixture
def client(sim):
    (client := Client(sim)).make()
    yield client
    client.clear()


def refusal(answer):
    return answer.status, answer.body["message"]


def test_hook_volumes_is_needed_for_a_create_that_names_any():
    with simulation() as sim:
        assert refusal(Client(sim).try_mount())[0] == 400
        assert "install the plugin volumes" in Client(sim).try_mount().body["message"]


def test_there_is_one_writer_or_many_readers_and_a_mounted_volume_stays(sim, client):
    path = f"/volumes/{client.volumes()['data']['volumeID']}"

    def assert_refused_for(holder, *answers):
        for answer in (*answers, client.call("DELETE", path), client.call("POST", f"{path}/release")):
            assert (answer.status, holder in answer.body["message"]) == (409, True), answer.body

    writer = client.mount()
    assert_refused_for(writer, client.try_mount(), client.try_mount(read_only=True))
    sim.do(Pause(writer))
    sim.restart()
    assert_refused_for(writer, client.try_mount())
    sim.do(Kill(writer))

    readers = [client.mount(read_only=True), client.mount(metadata={"agentenv.readOnlyVolumes": "data"})]
    readers += sim.do(Fork(readers[0], 1))
    assert client.volumes()["data"]["readers"] == readers
    assert [contents_of(sim, each).drives[0][:2] for each in readers] == [("/mnt/data", True)] * 3
    assert_refused_for(readers[0], client.try_mount())


def test_a_team_has_its_own_volumes_which_count_against_its_quota(sim, client):
    key = client.call("POST", "/api-keys", {"team": "red"}).body["key"]
    (red := Client(sim)).call = partial(client.call, headers={"X-API-Key": key})
    theirs = f"/volumes/{client.volumes()['data']['volumeID']}"
    assert (red.volumes(), red.try_mount().status) == ({}, 400)
    for request in (("GET", theirs), ("DELETE", theirs), ("POST", "/volumes", {"name": "a", "fromVolume": "data"})):
        assert red.call(*request).status == 404

    own = red.call("GET", f"/volumes/{red.make()}").body
    red.write(writer := red.mount())
    assert client.volumes()["data"]["writer"] is None
    sim.do(Kill(writer))
    sim.configure("teams", quotas={"red": {"stored_bytes": 1}})
    upload = f"/volumecontent/{own['volumeID']}/file?path=/a", b"a", {"Authorization": f"Bearer {own['token']}"}
    for answer in (red.call("POST", "/volumes", {"name": "more"}), client.call("PUT", *upload)):
        assert (answer.status, "quota stored_bytes" in answer.body["message"]) == (429, True)
    assert red.call("DELETE", f"/volumes/{own['volumeID']}").status == 204


def test_of_creates_that_race_for_two_volumes_one_gets_both(sim, client):
    client.make("more")
    api, mounts = Api(sim), [{"name": name, "path": f"/{name}"} for name in ("data", "more")]
    bodies = [{"templateID": "base", "volumeMounts": each} for each in (mounts, mounts[::-1]) * 3]
    answers = [sim.finish(task) for task in [api.begin("POST", "/sandboxes", body) for body in bodies]]
    assert sorted(answer.status for answer in answers) == [201] + [409] * 5
    assert {each["writer"] for each in client.volumes().values()} == set(sim.records())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"volumeMounts": [{"name": "data", "path": "/a"}, {"name": "none", "path": "/b"}]}, "no volume named 'none'"),
        ({"volumeMounts": [{"name": "data", "path": "/a"}, {"name": "data", "path": "/b"}]}, "only once"),
        ({"volumeMounts": [{"name": "data", "path": "/a"}, {"name": "more", "path": "/a"}]}, "same path"),
        ({"attachedDrives": [{"driveID": "data", "readOnly": False}]}, "same path"),
        *(({"volumeMounts": [{"name": "data", "path": path}]}, "path must") for path in ("a", "/a/", "//a", "/dev/a")),
        ({"metadata": {"agentenv.readOnlyVolumes": "data, dtaa"}}, "'dtaa'"),
    ],
)
def test_a_bad_mount_is_refused_and_takes_nothing(client, fields, reason):
    status, message = refusal(client.try_mount(**fields))
    assert (status, reason in message) == (400, True), message
    assert client.volumes()["data"]["writer"] is None


def killed(sim, writer):
    sim.do(Kill(writer))
    calls = sim.calls.names("kill")
    assert calls.index("envd.sync") < calls.index("supervisor.end")


def killed_with_a_deaf_guest(sim, writer):
    sim.calls.armed.append(Fault(Kind.FAIL, "envd.sync", "kill"))
    sim.do(Kill(writer))
    assert "only what its guest had flushed" in Api(sim).call("GET", f"/sandboxes/{writer}/ending").body["detail"]


def killed_while_paused(sim, writer):
    sim.do(Pause(writer))
    sim.do(Kill(writer))


def timed_out(sim, writer):
    Api(sim).call("POST", f"/sandboxes/{writer}/timeout", {"timeout": 1})
    sim.wait(2)


def vmm_died(sim, writer):
    sim.vmm_of(writer).die(Exit("signal", 9))
    sim.wait(1)


def vmm_died_with_no_agent(sim, writer):
    sim.crash()
    sim.vmm_of(writer).die(Exit("signal", 9))
    sim.start()


def host_died(sim, writer):
    sim.reboot()


@pytest.mark.parametrize(
    "ending",
    [killed, killed_with_a_deaf_guest, killed_while_paused, timed_out, vmm_died, vmm_died_with_no_agent, host_died],
)
def test_however_its_writer_ends_a_volume_has_what_that_wrote(sim, client, ending):
    writer = client.mount()
    for operation in (Snapshot(writer), Pause(writer)):
        client.write(writer)
        sim.do(operation)
    sim.do(Resume(writer))
    client.write(writer)
    sim.do(Snapshot(writer, "later"))
    written = client.write(writer)
    ending(sim, writer)
    assert sim.records() == {}
    assert client.held_by() == written


def killed_in_vain(sim, writer):
    assert Api(sim).call("DELETE", f"/sandboxes/{writer}").status == 500


@pytest.mark.parametrize("failing", ["storage.salvage_disk", "storage.disk_bytes"])
@pytest.mark.parametrize(
    ("ending", "reason"),
    [(killed_in_vain, "killed"), (vmm_died, None), (vmm_died_with_no_agent, None), (host_died, "node_lost")],
)
def test_a_volume_that_cannot_be_saved_is_refused_and_kept_until_it_can(sim, client, ending, reason, failing):
    written, volume = client.write(writer := client.mount()), client.volumes()["data"]
    sim.calls.failing.add(failing)
    ending(sim, writer)
    sim.wait(2 * RETRY_S)
    sim.run(sim.agent.node.collect_garbage, emptying_cache=False)

    token = {"Authorization": f"Bearer {client.call('GET', '/volumes/' + volume['volumeID']).body['token']}"}
    for answer in (
        client.try_mount(),
        client.try_mount(read_only=True),
        client.call("POST", "/volumes", {"name": "copy", "fromVolume": "data"}),
        client.call("GET", f"/volumecontent/{volume['volumeID']}/file?path=/a", headers=token),
        client.call("GET", f"/sandboxes/{writer}"),
        client.call("POST", f"/sandboxes/{writer}/pause"),
        client.call("DELETE", f"/sandboxes/{writer}"),
    ):
        status, message = refusal(answer)
        assert (status, writer in message, f"{INJECTED} of {failing}" in message) == (503, True, True), message
    assert client.call("POST", f"/volumes/{volume['volumeID']}/release").status == 409

    sim.calls.failing.clear()
    sim.wait(RETRY_S + 1)
    assert sim.records() == {}
    assert reason in (None, client.call("GET", f"/sandboxes/{writer}/ending").body["reason"])
    assert client.held_by() == written


def test_an_agent_starts_whichever_call_fails_as_it_ends_a_dead_writer():
    def attempt(fault):
        with simulation(hooks) as sim:
            (client := Client(sim)).make()
            written = client.write(client.mount())
            sim.settle()
            sim.calls.made.clear()
            sim.calls.armed += filter(None, [fault])
            sim.reboot()
            calls = sim.calls.names("recover")
            sim.wait(2 * RETRY_S)
            assert (sim.records(), client.held_by()) == ({}, written), fault
            client.clear()
            assert_all_accounted_for(sim)
            return calls

    calls = attempt(None)
    for at, call in list(enumerate(calls))[calls.index("supervisor.end") :]:
        attempt(Fault(Kind.FAIL, call, "recover", skip=calls[:at].count(call)))


def test_a_fork_and_a_copy_have_their_own_and_a_snapshot_has_a_plain_drive(sim, client):
    at_fork = client.write(parent := client.mount())
    (child,) = sim.do(Fork(parent, 1))
    sim.do(Snapshot(parent))
    client.make("copy", fromVolume="data")
    of_parent, of_child = client.write(parent), client.write(child)

    (mount,) = client.call("GET", f"/sandboxes/{child}").body["volumeMounts"]
    volumes = client.volumes()
    assert (mount["name"], mount["path"]) == (f"data-{child}", "/mnt/data")
    assert volumes[mount["name"]]["sourceVolumeID"] == volumes["data"]["volumeID"]
    from_snapshot = client.call("POST", "/sandboxes", {"templateID": "saved"}).body["sandboxID"]
    assert contents_of(sim, from_snapshot).drives[0][2] == at_fork
    client.write(from_snapshot)
    for sandbox_id in sim.records():
        sim.do(Kill(sandbox_id))
    assert [client.held_by(name) for name in ("data", mount["name"], "copy")] == [of_parent, of_child, at_fork]


def test_a_rollback_cannot_change_a_volume_under_its_guest(sim, client):
    def roll_back(sandbox_id, name):
        return client.call("POST", f"/sandboxes/{sandbox_id}/rollback", {"snapshotID": name}).status

    sim.do(Snapshot(writer := client.mount(), "written"))
    assert roll_back(writer, "written") == 409
    sim.do(Kill(writer))
    sim.do(Snapshot(reader := client.mount(read_only=True), "read"))
    assert [roll_back(reader, name) for name in ("written", "base", "read")] == [409, 409, 204]


def test_many_writers_in_turn_leave_a_short_stack(sim, client):
    for _ in range(40):
        written = client.write(writer := client.mount())
        sim.do(Kill(writer))
    sim.wait(10)
    depths = sim.database.execute("SELECT depth FROM snapshots JOIN kept_snapshots ON id = snapshot_id").fetchall()
    assert 0 < max(depths)[0] <= 16
    assert client.held_by() == written


def test_a_writer_whose_layers_are_damaged_leaves_the_volume_as_it_was(sim, client):
    before, writer = client.held_by(), client.mount()
    client.write(writer)
    sim.do(Pause(writer))
    manifest = sim.run(sim.agent.catalog.peek, sim.records()[writer].snapshot_id)
    sim.host.damaged_layers.add(manifest.drives[0].changes[0].id)
    sim.do(Kill(writer))
    assert client.call("GET", f"/sandboxes/{writer}/ending").body["hostFault"]
    assert client.held_by() == before


def test_a_volume_can_be_taken_from_a_sandbox_whose_record_was_lost(sim, client):
    writer = client.mount()
    sim.crash()
    with sim.database:
        sim.database.execute("DELETE FROM sandbox_labels")
        sim.database.execute("UPDATE sandboxes SET record = '{}'")
    sim.start()
    assert writer in client.try_mount().body["message"]
    assert client.call("POST", f"/volumes/{client.volumes()['data']['volumeID']}/release").body["writer"] is None
    client.mount()


def test_a_sandbox_without_volumes_costs_what_it_does_without_the_plugin(monkeypatch):
    def cost(*plugins):
        with simulation(*plugins) as sim, monkeypatch.context() as patch:
            sim.prepare()
            sim.wait(10)
            sim.calls.made.clear()
            transactions, run = [], Database.run
            patch.setattr(Database, "run", lambda *given, **how: transactions.append(how) or run(*given, **how))
            sim.do(Kill(Api(sim).call("POST", "/sandboxes", {"templateID": "base"}).body["sandboxID"]))
            return list(transactions), list(sim.calls.made)

    assert cost(hooks) == cost()


@pytest.mark.parametrize("operation", ["create", "fork", "kill"])
def test_whichever_call_fails_or_is_followed_by_a_crash_nothing_is_lost_or_stays_taken(operation):
    def attempt(fault):
        with simulation(hooks) as sim:
            (client := Client(sim)).make()
            written = client.write(writer := client.mount())
            if operation == "create":
                sim.do(Kill(writer))
            sim.settle()
            sim.calls.made.clear()
            sim.calls.armed += filter(None, [fault])
            with suppress(CrashedError):
                if operation == "create":
                    client.try_mount()
                else:
                    client.call(
                        *{"fork": ("POST", f"/sandboxes/{writer}/fork"), "kill": ("DELETE", f"/sandboxes/{writer}")}[
                            operation
                        ]
                    )
            calls = sim.calls.names(operation)
            if sim.calls.agent_is_dead:
                sim.restart()
            wait_for_retries(sim)
            holders = [volume["writer"] for volume in client.volumes().values()]
            assert set(holders) - {None} == set(sim.records()), fault
            assert len(holders) == max(len(sim.records()), 1), fault
            for sandbox_id in sim.records():
                sim.do(Kill(sandbox_id))
            assert {client.held_by(name) for name in client.volumes()} == {written}, fault
            client.clear()
            return calls

    calls = attempt(None)
    for at, call in enumerate(calls):
        for kind in (Kind.FAIL, Kind.CRASH):
            if can_happen(kind, call):
                attempt(Fault(kind, call, operation, skip=calls[:at].count(call)))
