"""A request with an Idempotency-Key takes effect once, whatever happens to its first try."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

from agentenv_host.plugin.errors import WorkloadError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.operations import Call, operation, operations_of
from agentenv_host.plugin.sandbox_api import Connection
from agentenv_host.state.database import Database
from agentenv_plugins.idempotency import hooks, receipts
from tests.orchestration.api import Api
from tests.orchestration.census import assert_all_accounted_for, assert_nothing_is_left, wait_for_retries
from tests.orchestration.contents import snapshot_names
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.operations import Create, Kill, Pause
from tests.orchestration.simulation import CrashedError, simulation

BASE = {"templateID": "base", "memory": False}
KEY = {"Idempotency-Key": "the-key-1"}


class Copies:
    """An operation of several steps, which goes on after it has made a sandbox."""

    is_broken = False

    @hookimpl
    def agentenv_operations(self, sandboxes):
        self._sandboxes = sandboxes
        return operations_of(self)

    @operation("POST", "/sandboxes/{id}/copy", status=201, idempotent=True)
    async def copy(self, call: Call) -> Connection:
        name = await self._sandboxes.snapshot(call.id)
        made = await self._sandboxes.create({"templateID": name})
        await asyncio.sleep(1)
        if self.is_broken:
            raise WorkloadError("the last step failed")
        await self._sandboxes.delete_snapshot(name)
        return made


@pytest.fixture
def plugins():
    return [hooks, Copies()]


@pytest.fixture
def api(sim, monkeypatch):
    monkeypatch.setattr(receipts, "time", sim.clock)
    return Api(sim)


REQUESTS = {
    "create": ("/v2/sandboxes", BASE, 1, 0),
    "cold create": ("/sandboxes-cold", {"image": "base"}, 1, 0),
    "fork": ("/sandboxes/{}/fork", {"count": 2}, 2, 0),
    "snapshot": ("/sandboxes/{}/snapshots", {}, 0, 1),
    "named snapshot": ("/sandboxes/{}/snapshots", {"name": "saved"}, 0, 1),
    "a plugin's": ("/sandboxes/{}/copy", None, 1, 0),
}
"""The path and the body, and how many sandboxes and snapshots it makes."""
each_request = pytest.mark.parametrize("name", REQUESTS)


def request_for(sim, name, key="the-key-1"):
    path, body, *_ = REQUESTS[name]
    parent = sim.do(Create(boot=True))
    sim.settle()
    return "POST", path.format(parent), body, {"Idempotency-Key": key}


def assert_made_once(sim, name, answer):
    assert answer.status == 201, answer.body
    new = list(sim.records().values())[1:]
    assert (len(new), len(snapshot_names(sim))) == REQUESTS[name][2:]
    told = [each["sandbox"] for each in answer.body] if name == "fork" else [answer.body]
    if new:
        assert {(each["sandboxID"], each["envdAccessToken"]) for each in told} == {(r.id, r.access_token) for r in new}
    else:
        assert [answer.body["snapshotID"].removesuffix(":default")] == list(snapshot_names(sim))


@each_request
def test_hook_idempotency_gives_retries_the_first_reply_at_once_and_after_a_restart(sim, api, name):
    request = request_for(sim, name)
    answers = [sim.finish(task) for task in [api.begin(*request) for _ in range(3)]]
    sim.restart()
    answers.append(api.call(*request))
    assert [(each.status, each.body) for each in answers] == [(201, answers[0].body)] * 4
    assert [each.headers.get("Idempotent-Replayed") for each in answers] == [None, "true", "true", "true"]
    assert_made_once(sim, name, answers[0])


@each_request
def test_a_retry_joins_the_first_try_whose_client_has_left(sim, api, name):
    request = request_for(sim, name)
    first = api.begin(*request)
    sim.wait(0.002)
    assert first.cancel()
    answer = api.call(*request)
    assert answer.headers["Idempotent-Replayed"] == "true"
    assert_made_once(sim, name, answer)


@each_request
@pytest.mark.parametrize("kind", [Kind.CRASH, Kind.FAIL])
def test_a_retry_makes_it_once_after_a_fault_at_any_call(sim, api, name, kind):
    request = request_for(sim, name)
    sim.calls.made.clear()
    api.call(*request)
    counts = Counter(sim.calls.made)
    assert_nothing_is_left(sim)
    sites = [(call, during, skip) for (during, call), count in counts.items() for skip in range(count)]
    assert {"database.save_records", "database.name_snapshot"} & {site[0] for site in sites}
    for number, site in enumerate(sites):
        print(site)  # the last one printed is the one that failed
        request = request_for(sim, name, f"key-{number}")
        sim.calls.armed.append(Fault(kind, *site))
        first = None
        try:
            first = api.call(*request)
            wait_for_retries(sim)
        except CrashedError:
            sim.restart()
        assert not sim.calls.armed
        answer = api.call(*request)
        if first and first.status == 201:
            assert answer.body == first.body
        if name == "fork" and any("error" in each for each in answer.body):
            assert len(sim.records()) == 1 + sum("sandbox" in each for each in answer.body) == 2
        else:
            assert_made_once(sim, name, answer)
        assert_nothing_is_left(sim)


@each_request
def test_or_after_a_crash_that_follows_any_transaction(sim, api, name, monkeypatch):
    async def run(*arguments, **options):
        nonlocal left
        result = await real_run(*arguments, **options)
        if (left := left - 1) == 0:
            sim.calls.crash()
            sim.calls.stop_if_dead()
        return result

    real_run, left = Database.run, -1
    monkeypatch.setattr(Database, "run", run)
    for count in range(1, 200):
        request, left = request_for(sim, name, f"key-{count}"), count
        with suppress(CrashedError):
            api.call(*request)
            left = -1
            break
        sim.restart()
        assert_made_once(sim, name, api.call(*request))
        assert_all_accounted_for(sim)
        assert_nothing_is_left(sim)
    assert 5 < count < 199


def test_the_same_key_with_another_request_is_refused(sim, api):
    body = BASE | {"metadata": {"a": "é", "b": "2"}}
    first = api.call("POST", "/v2/sandboxes", body, KEY).body
    respelt = b' {"metadata": {"b": "\\u0032", "a": "\xc3\xa9"},\r\n"memory": false, "templateID": "base"}'
    assert api.call("POST", "/sandboxes", respelt, KEY).body == first
    for path, other in (("/sandboxes", body | {"timeout": 1}), (f"/sandboxes/{first['sandboxID']}/fork", body)):
        refusal = api.call("POST", path, other, KEY)
        assert (refusal.status, "another request" in refusal.body["message"]) == (409, True)
    assert api.call("POST", "/sandboxes", body, KEY).body == first
    assert list(sim.records()) == [first["sandboxID"]]


def test_so_it_is_after_a_crash_before_the_reply(sim, api):
    sim.calls.armed.append(Fault(Kind.CRASH, "database.save_records"))
    with pytest.raises(CrashedError):
        api.call("POST", "/sandboxes", BASE, KEY)
    sim.restart()
    assert api.call("POST", "/sandboxes", BASE | {"timeout": 9}, KEY).status == 409
    assert len(sim.records()) == 1


def test_a_key_may_have_any_printable_characters_and_its_case_counts(sim, api):
    for key in ("Run_7/a b=", "run_7/a b=", "Run_7/a b="):
        assert api.call("POST", "/sandboxes", BASE, {"Idempotency-Key": key}).status == 201
    assert len(sim.records()) == 2


@pytest.mark.parametrize("key", ["", "é", "x" * 256])
def test_a_malformed_key_is_refused(sim, api, key):
    refusal = api.call("POST", "/sandboxes", BASE, {"Idempotency-Key": key})
    assert (refusal.status, "Idempotency-Key" in refusal.body["message"], sim.records()) == (400, True, {})


def test_a_request_that_fails_leaves_its_key_free(sim, api):
    for body, status in ((b"{", 400), (b"[" * 100_000, 400), ({"timeout": -1}, 400), ({"templateID": "absent"}, 404)):
        assert api.call("POST", "/sandboxes", body, KEY).status == status
    assert api.call("POST", "/sandboxes", BASE, KEY).status == 201


def test_what_an_operation_made_before_it_failed_is_undone(sim, api, plugins):
    request = request_for(sim, "a plugin's")
    plugins[1].is_broken = True
    assert api.call(*request).status == 422
    assert (len(sim.records()), list(snapshot_names(sim))) == (1, [])
    plugins[1].is_broken = False
    assert_made_once(sim, "a plugin's", api.call(*request))


def test_a_fork_is_tried_again_only_if_no_child_started(sim, api):
    request = request_for(sim, "fork")
    sim.configure("capacity", max_vms=1)
    assert [each["error"]["code"] for each in api.call(*request).body] == [429, 429]
    sim.configure("capacity", max_vms=2)
    half = api.call(*request).body
    assert sorted(key for each in half for key in each) == ["error", "sandbox"]
    sim.configure("capacity", max_vms=3)
    assert (api.call(*request).body, len(sim.records())) == (half, 2)


def test_a_retry_does_not_bring_back_a_sandbox_that_has_ended(sim, api):
    first = api.call("POST", "/sandboxes", BASE, KEY).body
    fork = "POST", f"/sandboxes/{first['sandboxID']}/fork", {"count": 2}, {"Idempotency-Key": "fork"}
    killed, paused = api.call(*fork).body
    sim.do(Kill(first["sandboxID"]))
    sim.do(Kill(killed["sandbox"]["sandboxID"]))
    sim.do(Pause(paused["sandbox"]["sandboxID"]))

    again = api.call("POST", "/sandboxes", BASE, KEY)
    assert (again.status, again.body["ending"]["sandboxID"]) == (404, first["sandboxID"])
    gone, kept = api.call(*fork).body
    assert (gone["error"]["code"], "reason=killed" in gone["error"]["message"], kept) == (404, True, paused)
    assert list(sim.states().values()) == ["paused"]


def test_keys_expire_and_are_bounded(sim, api):
    def create(key):
        return api.call("POST", "/sandboxes", BASE, {"Idempotency-Key": key})

    sim.configure("idempotency", kept_s=60, max_keys=2)
    first = create("one").body
    sim.wait(40)
    second = create("two").body
    assert (create("three").status, create("one").body) == (429, first)
    sim.wait(30)
    assert create("one").body["sandboxID"] != first["sandboxID"]
    assert create("two").body == second
    assert sim.database.execute("SELECT count(*) FROM idempotency_keys").fetchone() == (2,)


def test_no_key_token_or_variable_is_stored_with_the_receipt(sim, api):
    body = BASE | {"envVars": {"SECRET": "hunter2"}, "network": {"allowPublicTraffic": False}}
    made = api.call("POST", "/sandboxes", body, KEY).body
    stored = str(sim.database.execute("SELECT * FROM idempotency_keys").fetchall())
    assert made["sandboxID"] in stored
    secrets = "hunter2", *KEY.values(), made["envdAccessToken"], made["trafficAccessToken"]
    assert [secret for secret in secrets if secret in stored] == []
    assert api.call("POST", "/sandboxes", body, KEY).body == made


def test_a_create_without_a_key_does_not_involve_the_plugin(sim, api):
    assert api.call("POST", "/sandboxes", BASE).body != api.call("POST", "/sandboxes", BASE).body
    assert sim.database.execute("SELECT * FROM sqlite_schema WHERE name GLOB 'idempotency*'").fetchall() == []


def test_without_the_plugin_a_key_is_refused():
    with simulation() as sim:
        refusal = Api(sim).call("POST", "/sandboxes", BASE, KEY)
        assert (refusal.status, "install the plugin" in refusal.body["message"], sim.records()) == (400, True, {})
