"""Keys, names, quotas and turns of teams, on the real agent."""

import asyncio
import hashlib
import logging
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp import web

from agentenv_host.plugin.access import AccessPolicy
from agentenv_host.plugin.callers import Access, Caller
from agentenv_host.plugin.errors import CapacityError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.operations import Call, moment, operation, operations_of
from agentenv_host.state.database import Database
from agentenv_plugins.builder.build import Build
from agentenv_plugins.idempotency import hooks as idempotency
from agentenv_plugins.teams import hooks, key_routes, keys
from tests.orchestration.api import KEY, Api
from tests.orchestration.contents import write
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.operations import Hibernate, Request


class Company(AccessPolicy):
    """Its own authentication, and routes that have not thought about teams."""

    @hookimpl
    def agentenv_access(self):
        return self

    @hookimpl
    def agentenv_operations(self, sandboxes):
        self.sandboxes = sandboxes
        return operations_of(self)

    @hookimpl
    def agentenv_routes(self):
        return [web.get("all", _answer)]

    async def authenticate(self, key, request):
        team = key.removeprefix("token of ")
        return Caller(team, name="ann@example.com") if team != key else None

    @operation("GET", "/without-a-rule", status=200)
    async def without_a_rule(self, call: Call) -> str:
        return call.caller.team

    @operation("GET", "/sandboxes/{id}/unchecked", status=200, access=Access.TEAM)
    async def unchecked(self, call: Call) -> str:
        return call.caller.team

    @operation("GET", "/owners/{id}", status=200, access=Access.TEAM)
    async def owner(self, call: Call) -> str:
        return (await self.sandboxes.get(call.id)).team


async def _answer(request):
    return web.json_response("all")


class Client:
    def __init__(self, api, key, **headers):
        self._api, self.key, self._headers = api, key, headers

    def begin(self, method, path, body=None, **headers):
        return self._api.begin(method, path, body, {"X-API-Key": self.key} | self._headers | headers)

    def call(self, *arguments, **headers):
        return self._api._sim.finish(self.begin(*arguments, **headers))

    def get(self, path, field):
        return [each[field] for each in self.call("GET", path).body]

    def begin_create(self, template="base", **fields):
        return self.begin("POST", "/sandboxes", {"templateID": template, "timeout": 3600} | fields)

    def try_create(self, *arguments, **fields):
        return self._api._sim.finish(self.begin_create(*arguments, **fields))

    def create(self, *arguments, **fields):
        answer = self.try_create(*arguments, **fields)
        assert answer.status == 201, answer.body
        return answer.body["sandboxID"]

    def begin_build(self, name, base="base", **fields):
        """Returns what asks for its status."""
        job = self.call("POST", "/v3/templates", {"name": name, "minFreeDiskMb": 0}).body
        path = f"/templates/{job['templateID']}/builds/{job['buildID']}"
        assert self.call("POST", f"/v2{path}", {"fromTemplate": base} | fields).status == 202
        return lambda: self.call("GET", f"{path}/status").body

    def build(self, name, base="base"):
        status = self.begin_build(name, base)
        self._api._sim.wait(5)
        return status()


@pytest.fixture
def plugins():
    return [hooks, SimpleNamespace(**vars(idempotency)), Company()]  # each is named after its type


@pytest.fixture
def api(sim):
    yield (api := Api(sim))
    for team in ("red", "blue"):
        acting = Client(api, KEY, **{"Agentenv-Team": team})
        for name in acting.get("/snapshots", "snapshotID") + acting.get("/v2/templates", "templateID"):
            acting.call("DELETE", f"/templates/{name}")


@pytest.fixture
def admin(api):
    return Client(api, KEY)


@pytest.fixture
def red(api):
    return Client(api, api.call("POST", "/api-keys", {"team": "red", "name": "ci"}).body["key"])


@pytest.fixture
def blue(api):
    return Client(api, api.call("POST", "/api-keys", {"team": "blue"}).body["key"])


def limit(sim, **quota):
    sim.configure("teams", quotas={"red": quota})


# Keys.


def test_a_key_is_stored_hashed_and_works_until_it_is_revoked(sim, admin, red, blue):
    stored = (sim.config.agent.home / "team_keys.json").read_text()
    assert (red.key[4:] in stored, hashlib.sha256(red.key.encode()).hexdigest() in stored) == (False, True)
    sim.restart()
    (listed,) = red.call("GET", "/api-keys").body
    assert (listed["name"], listed["mask"]["maskedValueSuffix"], "key" in listed) == ("ci", red.key[-4:], False)
    assert admin.call("DELETE", f"/api-keys/{listed['id']}").status == 204
    sim.restart()
    refusal = red.call("GET", "/v2/sandboxes")
    assert (refusal.status, "is revoked" in refusal.body["message"]) == (401, True)
    assert admin.call("PATCH", f"/api-keys/{listed['id']}", {"expiresAt": None}).body["status"] == "revoked"
    assert sorted(admin.get("/api-keys", "status")) == ["active", "revoked"]


def test_a_key_ends_on_its_date_which_can_be_moved(sim, api, admin, monkeypatch):
    for module in (keys, key_routes):
        monkeypatch.setattr(module, "time", sim.clock)

    def in_s(seconds):
        return moment(sim.clock.time() + seconds).isoformat()

    made = admin.call("POST", "/api-keys", {"team": "red", "name": "temporary", "expiresAt": in_s(10)}).body
    assert (client := Client(api, made["key"])).call("GET", "/teams").status == 200
    sim.wait(11)
    assert "is expired" in client.call("GET", "/teams").body["message"]
    assert admin.call("PATCH", f"/api-keys/{made['id']}", {"expiresAt": in_s(10)}).body["name"] == "temporary"
    assert client.call("GET", "/teams").status == 200
    for wrong in ({"expiresAt": in_s(-1)}, {"expires": in_s(10)}, {"team": "Red"}, {"team": "a~b"}, {"name": "a\nb"}):
        assert admin.call("POST", "/api-keys", wrong).status == 400


def test_hook_access_brings_a_companys_own_authentication(api, admin, red):
    sandbox_id = Client(api, "token of red").create()
    assert red.get("/v2/sandboxes", "sandboxID") == [sandbox_id]
    assert [Client(api, key).call("GET", "/teams").status for key in ("", "e2b_0", "token of ~x")] == [401, 401, 500]


def test_the_journal_says_who_did_what(api, admin, red, caplog):
    caplog.set_level(logging.INFO, "agentenv_plugins.teams")
    sandbox_id = red.create(envVars={"PASSWORD": "hunter2"})
    red.call("GET", "/v2/sandboxes"), red.call("GET", "/nodes"), admin.call("DELETE", f"/sandboxes/{sandbox_id}")
    lines = [record.getMessage() for record in caplog.records if "audit" in record.name]
    who = f"team=red caller='ci {red.get('/api-keys', 'id')[0]}'"
    assert [re.sub(r" from=.*? (?=[A-Z]+ /)", " ", line) for line in lines] == [
        f"audit: {who} POST /sandboxes status=201 ids={sandbox_id}",
        f"audit: {who} GET /nodes status=403",
        f"audit: team=default caller='administrator' DELETE /sandboxes/{sandbox_id} status=204",
    ]


# Who sees what.


def test_a_plugins_routes_are_safe_without_a_thought(admin, red, blue):
    sandbox_id = red.create()
    paths = "/without-a-rule", "/plugins/Company/all", f"/sandboxes/{sandbox_id}/unchecked", f"/owners/{sandbox_id}"
    assert [blue.call("GET", path).status for path in paths] == [403, 403, 404, 404]
    assert [admin.call("GET", path).body for path in paths] == ["default", "all", "red", "red"]


def test_the_administrator_lists_one_team_and_reaches_any_sandbox_for_its_owner(sim, api, admin, red):
    own, theirs = admin.create(), red.create()
    assert admin.get("/v2/sandboxes", "sandboxID") == [own]
    assert Client(api, KEY, **{"Agentenv-Team": "red"}).get("/v2/sandboxes", "sandboxID") == [theirs]
    assert red.call("GET", "/v2/sandboxes", **{"Agentenv-Team": "default"}).status == 403
    assert admin.call("POST", f"/sandboxes/{theirs}/snapshots", {"name": "kept"}).status == 201
    (child,) = admin.call("POST", f"/sandboxes/{theirs}/fork").body
    assert admin.call("DELETE", f"/sandboxes/{theirs}").status == 204
    sim.restart()
    assert red.get("/v2/sandboxes", "sandboxID") == [child["sandbox"]["sandboxID"]]
    assert (red.get("/snapshots", "snapshotID"), admin.get("/snapshots", "snapshotID")) == (["kept:default"], [])
    assert (red.get("/endings", "sandboxID"), admin.get("/endings", "sandboxID")) == ([theirs], [])
    assert {each.sandbox.team for each in sim.transitions() if each.sandbox.sandbox_id != own} == {"red"}


def test_teams_have_the_same_names_and_idempotency_keys_for_different_things(sim, admin, red, blue):
    clients, keyed = (admin, red, blue), {"Idempotency-Key": "first"}
    made = [each.call("POST", "/sandboxes", {"templateID": "base"}, **keyed).body["sandboxID"] for each in clients]
    for client, sandbox_id in zip(clients, made, strict=True):
        assert client.call("POST", f"/sandboxes/{sandbox_id}/snapshots", {"name": "same"}).status == 201
    assert [each.call("GET", "/snapshots/same").body["sandboxID"] for each in clients] == made
    assert len(set(made)) == 3
    assert red.call("DELETE", "/templates/same").status == 204
    assert [each.try_create("same").status for each in clients] == [201, 404, 201]
    assert ["did you mean same" in each.try_create("sme").body["message"] for each in clients] == [True, False, True]
    assert [each.try_create("~blue~same").status for each in clients] == [404] * 3


def test_another_teams_snapshot_is_no_source_for_a_rollback_or_a_build(red, blue):
    red.call("POST", f"/sandboxes/{red.create()}/snapshots", {"name": "private"})
    for name in ("private", "red/private"):
        assert blue.call("POST", f"/sandboxes/{blue.create()}/rollback", {"snapshotID": name}).status == 404
        assert "not found" in blue.build("copy", name)["reason"]["message"]
    assert red.call("PATCH", "/v2/templates/private", {"public": True}).status == 409


def test_a_public_template_is_used_by_all_and_changed_by_its_owner_alone(admin, red, blue):
    build_id = red.build("tool")["buildID"]
    assert [blue.try_create(name).status for name in ("red/tool", f"red/tool:{build_id}")] == [404, 404]
    assert red.call("PATCH", "/v2/templates/tool", {"public": True}).body == {"names": ["red/tool"]}
    assert red.build("tool:v2")["status"] == "ready"
    for other in (admin, blue):
        assert other.get("/v2/templates", "names") == [["red/tool:v2"], ["red/tool"], ["base"]]
        assert [other.try_create(name).status for name in ("red/tool", "red/tool:v2", "tool")] == [201, 201, 404]
        for change in (
            ("PATCH", "/v2/templates/red/tool", {"public": False}),
            ("DELETE", "/templates/red/tool"),
            ("POST", "/templates/tags", {"target": "red/tool", "tags": ["v2"]}),
            ("DELETE", "/templates/tags", {"name": "red/tool", "tags": ["v2"]}),
        ):
            assert other.call(*change).status == 403
        assert other.call("GET", f"/templates/red/tool/builds/{build_id}/status").status == 404
    assert blue.call("DELETE", "/templates/base").status == 403
    red.call("PATCH", "/v2/templates/tool", {"public": False})
    assert (blue.try_create("red/tool").status, blue.get("/v2/templates", "templateID")) == (404, ["base"])


def test_pages_of_own_and_public_templates_have_each_once(red, blue):
    for client, name in ((red, "a"), (blue, "m"), (red, "z")):
        client.build(name)
        client.call("POST", "/templates/tags", {"target": name, "tags": ["v1", "v2"]})
        client.call("PATCH", f"/v2/templates/{name}", {"public": True})
    found, query = [], ""
    while query is not None:
        page = blue.call("GET", f"/v2/templates?limit=2{query}")
        found += [each["names"] for each in page.body]
        query = (token := page.headers.get("X-Next-Token")) and f"&nextToken={token}"
    assert (found, len(found)) == (blue.get("/v2/templates", "names"), 10)


# Quotas.


@pytest.mark.parametrize("name", ["sandboxes", "vcpus", "memory_mib"])
def test_a_quota_holds_in_a_burst_of_creates_forks_and_resumes(sim, red, blue, name):
    parent, *paused = (red.create() for _ in range(4))
    for sandbox_id in paused:
        red.call("POST", f"/sandboxes/{sandbox_id}/pause")
    each = red.call("GET", "/teams").body[0]["use"][name]
    limit(sim, **{name: 5 * each})
    sim.calls.slow_s["envd.greet"] = 1
    tasks = [red.begin("POST", f"/sandboxes/{parent}/fork", {"count": 2}), red.begin_create(), red.begin_create()]
    tasks += [red.begin("POST", f"/sandboxes/{sandbox_id}/resume") for sandbox_id in paused]
    forked, *others = map(sim.finish, tasks)
    refusals = [one["error"] for one in forked.body if "error" in one] + [
        one.body for one in others if one.status > 201
    ]
    assert [(one["code"], f"its quota {name} is {5 * each}" in one["message"]) for one in refusals] == [(429, True)] * 3
    assert Counter(sim.states().values())["running"] == 5
    assert blue.try_create().status == 201
    sim.restart()
    assert red.try_create().status == 429
    red.call("DELETE", f"/sandboxes/{parent}")
    assert red.try_create().status == 201


def test_a_hibernated_sandbox_counts_and_wakes_but_traffic_resumes_none_past_the_quota(sim, red):
    resuming = red.create(autoPause=True, autoResume={"enabled": True})
    red.call("POST", f"/sandboxes/{resuming}/pause")
    sim.do(Hibernate(hibernated := red.create()))
    limit(sim, sandboxes=1)
    assert red.try_create().status == 429
    with pytest.raises(CapacityError, match="quota sandboxes"):
        sim.do(Request(resuming))
    sim.do(Request(hibernated))
    assert sim.states() == {resuming: "paused", hibernated: "running"}


def test_a_rollback_cannot_grow_a_sandbox_past_the_quota(sim, red):
    large = red.create(cpuCount=4)
    red.call("POST", f"/sandboxes/{large}/snapshots", {"name": "large"}), red.call("DELETE", f"/sandboxes/{large}")
    path = f"/sandboxes/{red.create(cpuCount=1)}/rollback"
    limit(sim, vcpus=3)
    assert "quota vcpus is 3" in red.call("POST", path, {"snapshotID": "large"}).body["message"]
    limit(sim, vcpus=4)
    assert [red.call("POST", path, {"snapshotID": "large"}).status for _ in range(2)] == [204, 204]


def test_a_create_that_fails_gives_its_share_back(sim, red):
    limit(sim, sandboxes=1)
    sim.calls.armed.append(Fault(Kind.FAIL, "database.save_records"))
    assert [red.try_create().status for _ in range(3)] == [500, 201, 429]


def test_a_team_that_has_stored_its_quota_stores_no_more_until_it_deletes_some(sim, red, blue):
    def stored(client):
        return client.call("GET", "/teams").body[0]["use"]["stored_bytes"]

    limit(sim, stored_bytes=1)
    write(sim, sandbox_id := red.create())
    path = f"/sandboxes/{sandbox_id}"
    assert red.call("POST", f"{path}/snapshots", {"name": "first"}).status == 201
    (listed,) = red.call("GET", "/snapshots").body
    assert listed["diskBytes"] < stored(red) <= listed["diskBytes"] + listed["memoryBytes"]
    assert stored(blue) == 0
    for refused in (
        (f"{path}/snapshots",),
        (f"{path}/pause",),
        ("/v3/templates", {"name": "a"}),
        ("/sandboxes", {"templateID": "base"}),
    ):
        answer = red.call("POST", *refused)
        assert (answer.status, "quota stored_bytes is 1" in answer.body["message"]) == (429, True)
    red.call("DELETE", "/templates/first")
    assert (stored(red), red.try_create().status, red.call("POST", f"{path}/pause").status) == (0, 201, 204)
    assert stored(red) > 0
    assert red.call("POST", f"{path}/resume").status == 201


@pytest.mark.parametrize(("quota", "field", "most"), [("vcpus", "cpuCount", 1), ("memory_mib", "memoryMB", 256)])
def test_a_build_cannot_take_a_vm_larger_than_its_teams_quota(sim, red, blue, quota, field, most):
    def reserve(client, amount):
        return client.call("POST", "/v3/templates", {"name": "a", field: amount})

    limit(sim, **{quota: most})
    refusal = reserve(red, 2 * most)
    assert (refusal.status, f"quota {quota} is {most}" in refusal.body["message"]) == (429, True)
    assert (reserve(red, most).status, reserve(blue, 2 * most).status) == (202, 202)


def slow_builds(sim, monkeypatch, **settings):
    """Each takes 10 s, one at a time."""

    async def slowly(build):
        await asyncio.sleep(10)
        return await run(build)

    run = Build.run
    monkeypatch.setattr(Build, "run", slowly)
    sim.stop()
    sim.configure("templates", parallel_builds=1, **settings)
    sim.start()


def test_a_waiting_build_fails_if_its_team_has_stored_its_quota_when_its_turn_comes(sim, red, blue, monkeypatch):
    slow_builds(sim, monkeypatch)
    limit(sim, stored_bytes=1)
    write(sim, sandbox_id := red.create())
    first, second = blue.begin_build("first"), red.begin_build("second")
    assert red.call("POST", f"/sandboxes/{sandbox_id}/snapshots").status == 201
    sim.wait(30)
    assert (first()["status"], second()["status"]) == ("ready", "error")
    assert "quota stored_bytes is 1" in second()["reason"]["message"]


def test_a_team_that_floods_the_build_queue_neither_fills_it_nor_keeps_another_waiting(sim, red, blue, monkeypatch):
    slow_builds(sim, monkeypatch, max_jobs=5)
    flood = [red.begin_build(f"red-{number}", force=True) for number in range(5)]
    assert red.call("POST", "/v3/templates", {"name": "more"}).status == 429
    other = blue.begin_build("blue")
    sim.wait(38)
    assert [status()["status"] for status in (other, *flood)] == ["ready"] * 3 + ["building"] * 3
    sim.wait(60)


def test_the_default_quota_fills_in_for_every_team_but_the_administrators(sim, admin, red, blue):
    sim.configure("teams", quotas={"red": {"vcpus": 9}}, default_quota={"sandboxes": 0, "vcpus": 1})
    assert admin.get("/teams", "quota") == [{"sandboxes": 0, "vcpus": 1}, {}, {"sandboxes": 0, "vcpus": 9}]
    assert [each.try_create().status for each in (blue, admin, red)] == [429, 201, 429]


def test_a_teams_create_takes_the_database_no_more_work_than_the_administrators(sim, admin, red, monkeypatch):
    def jobs_of(client):
        jobs.clear()
        client.create()
        return len(jobs)

    def counted(self, *arguments, **options):
        jobs.append(arguments)
        return run(self, *arguments, **options)

    admin.create()
    limit(sim, sandboxes=10)
    jobs, run = [], Database.run
    monkeypatch.setattr(Database, "run", counted)
    assert 0 < jobs_of(red) == jobs_of(admin)


# Turns on a full host.


@pytest.mark.parametrize("flood", [3, 20, 30])
def test_while_one_team_floods_a_full_host_anothers_create_waits_for_at_most_two_places(sim, red, blue, flood):
    sim.configure("capacity", max_vms=4, max_waiting=20, max_wait_s=600)
    running = [red.create() for _ in range(4)]
    flooding = [red.begin_create() for _ in range(flood)]
    sim.wait(1)
    waiting = blue.begin_create()
    sim.wait(1)
    assert (waiting.done(), red.call("GET", "/teams").body[0]["use"]["waiting"]) == (False, min(flood, 20))
    for sandbox_id in running[:2]:
        red.call("DELETE", f"/sandboxes/{sandbox_id}")
        flooding += [red.begin_create() for _ in range(5)]
        sim.wait(2)
    assert waiting.done()
    assert waiting.result().status == 201
    sim.configure("capacity", max_vms=100)
    assert {sim.finish(task).status for task in flooding} <= {201, 429}
