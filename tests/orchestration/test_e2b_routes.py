"""The routes that E2B's CLI and dashboard use, and its SDKs do not."""

import json
from datetime import datetime

import pytest
from e2b.api.client import models

from agentenv_host.plugin.supervisor import Line
from agentenv_host.plugin.templates import Template
from agentenv_host.templates.job_table import JobTable
from agentenv_plugins.builder import overview_routes
from agentenv_plugins.builder.jobs import Entry, Report
from agentenv_plugins.e2b_routes import hooks, metrics
from tests.orchestration.api import Api
from tests.orchestration.operations import Kill, Pause


@pytest.fixture
def plugins():
    return [hooks]


@pytest.fixture
def api(sim, monkeypatch):
    monkeypatch.setattr(metrics, "time", sim.clock)
    return Api(sim)


def create(api, **fields):
    return api.call("POST", "/sandboxes", {"templateID": "base", "memory": False} | fields).body["sandboxID"]


def unix_ms(entry):
    at = datetime.fromisoformat(entry["timestamp"])
    return int(at.replace(microsecond=0).timestamp()) * 1000 + at.microsecond // 1000


def test_the_unpaged_list_has_all_that_run(sim, api):
    first, second, paused = (create(api, metadata={"run": run}) for run in "121")
    sim.do(Pause(paused))
    listed = api.call("GET", "/sandboxes").body
    assert listed == api.call("GET", "/v2/sandboxes?state=running").body
    assert [models.ListedSandbox.from_dict(each).sandbox_id for each in listed] == [second, first]
    assert [each["sandboxID"] for each in api.call("GET", "/sandboxes?metadata=run%3D1").body] == [first]
    assert api.call("GET", "/sandboxes?state=paused").status == 400


def test_a_refresh_lengthens_a_life_and_never_shortens_it(sim, api):
    def left_after(body):
        assert api.call("POST", path, body).status == 204
        return round(sim.records()[sandbox_id].end_at - sim.clock.time())

    path = f"/sandboxes/{(sandbox_id := create(api, timeout=5))}/refreshes"
    bodies = None, {"duration": 3}, {"duration": 100}, {"duration": 50}
    assert [left_after(body) for body in bodies] == [15, 15, 100, 100]
    assert [api.call("POST", path, {"duration": each}).status for each in (-1, 3601)] == [400, 400]
    sim.wait(90)
    sim.do(Pause(sandbox_id))
    assert (api.call("POST", path).status, sim.states()) == (409, {sandbox_id: "paused"})
    sim.do(Kill(sandbox_id))
    assert api.call("POST", path).status == 404


def test_a_batch_has_a_sample_of_each_sandbox_that_runs(sim, api):
    first, second, paused = (create(api) for _ in range(3))
    sim.do(Pause(paused))
    batch = api.call("GET", f"/sandboxes/metrics?sandbox_ids={first},{second},{paused},absent,{first}").body
    assert batch == {
        "sandboxes": {each: api.call("GET", f"/sandboxes/{each}/metrics").body[0] for each in (first, second)}
    }
    for ids in ("a/b", ",".join(map(str, range(101)))):
        assert api.call("GET", f"/sandboxes/metrics?sandbox_ids={ids}").status == 400


def test_a_log_has_the_console_and_the_changes_of_state(sim, api, monkeypatch):
    async def output(_):
        return console

    def messages(query):
        return [each["message"] for each in api.call("GET", f"/v2/sandboxes/{sandbox_id}/logs?{query}").body["logs"]]

    sandbox_id, _ = create(api), create(api)
    console = [Line(sim.clock.time() + 1, '"Hello'), Line(sim.clock.time() + 2, "hello again")]
    monkeypatch.setattr(sim.agent.providers.supervisor, "output", output)
    sim.wait(3)
    sim.do(Kill(sandbox_id))

    every = ["the sandbox is starting", "the sandbox is running", '"Hello', "hello again"]
    every.append("the sandbox has ended: a client killed it")
    old = api.call("GET", f"/sandboxes/{sandbox_id}/logs").body
    assert messages("") == [each.message for each in models.SandboxLogs.from_dict(old).log_entries] == every
    assert json.loads(old["logs"][2]["line"]) == {"level": "info", "message": '"Hello', "logger": "console"}
    at = unix_ms(old["logs"][2])
    assert (messages(f"cursor={at}"), messages(f"cursor={at + 1}&limit=1")) == (every[2:], every[3:4])
    assert (messages(f"cursor={at}&direction=backward"), messages("direction=backward")) == (every[2::-1], every[::-1])
    assert (messages("level=info"), messages("level=warn"), messages("search=Hello")) == (every[1:], [], every[2:3])
    assert api.call("GET", f"/sandboxes/{sandbox_id}/logs?start={at + 1}").body["logs"] == old["logs"][3:]
    assert [api.call("GET", f"{version}/sandboxes/absent/logs").status for version in ("", "/v2")] == [404, 404]


def test_templates_are_listed_a_name_an_item(sim, api, monkeypatch):
    monkeypatch.setattr(overview_routes, "MAX_PAGE", 2)
    base = sim.run(sim.agent.names.get, "base")
    references = ("org/app", "default"), ("other", "v1"), ("org/app", "v2"), ("other", "v2")
    made = [Template(*each, base.snapshot_id, created_at=base.created_at + 1 + n) for n, each in enumerate(references)]
    for template in made:
        sim.run(sim.agent.names.assign, template)
    listed = [models.Template.from_dict(each) for each in api.call("GET", "/templates?teamID=any").body]
    assert [(each.template_id, each.build_id, each.names, each.build_count) for each in listed] == [
        ("other", made[3].build_id, ["other:v2", "other:v1"], 2),
        ("org/app", made[0].build_id, ["org/app:v2", "org/app"], 2),
        ("base", base.build_id, ["base"], 1),
    ]
    detail = models.TemplateWithBuilds.from_dict(api.call("GET", "/templates/org/app").body)
    assert detail.to_dict() == listed[1].to_dict() | {"builds": []}
    assert len(api.call("GET", "/templates/org/app/tags").body) == 2
    assert api.call("GET", "/templates/aliases/other").body["templateID"] == "other"
    assert api.call("GET", "/templates/absent").status == 404
    for name in ("org/app", "other"):
        assert api.call("DELETE", f"/templates/{name}").status == 204


def test_a_templates_builds_and_their_logs_come_in_pages(sim, api):
    entries = [Entry(at=1000 + n, level="warn" if n % 50 == 0 else "info", message=str(n)) for n in range(150)]
    for number in range(3):
        report = Report(id=f"job{number}", template="app", created_at=number + 1, status="error", entries=entries)
        sim.run(JobTable(sim.agent.names._database).save, report.id, "app", number + 1, None, report.model_dump_json())

    first = api.call("GET", "/templates/app?limit=2")
    second = api.call("GET", f"/templates/app?nextToken={first.headers['X-Next-Token']}")
    pages = [[each["buildID"] for each in page.body["builds"]] for page in (first, second)]
    assert (pages, first.body["buildStatus"]) == ([["job2", "job1"], ["job0"]], "error")

    def numbers(query):
        page = api.call("GET", f"/templates/app/builds/job1/logs?{query}").body
        return [int(each.message) for each in models.TemplateBuildLogsResponse.from_dict(page).logs]

    assert (numbers("source=persistent"), numbers("cursor=1099001")) == (list(range(100)), list(range(100, 150)))
    assert (numbers("direction=backward&limit=2"), numbers("level=warn")) == ([149, 148], [0, 50, 100])
    assert api.call("GET", "/templates/app/builds/job1/logs?limit=101").status == 400
    assert api.call("GET", "/templates/base/builds/job1/logs").status == 404
