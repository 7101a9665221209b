"""One call acts on all the sandboxes that have some metadata."""

import pytest

from agentenv_plugins.groups import hooks
from agentenv_plugins.groups.routes import PARALLEL_ON_A_NODE
from tests.orchestration.api import Api
from tests.orchestration.in_memory.calls import Fault, Kind
from tests.orchestration.operations import Hibernate, Kill, Pause

RUN = {"run": "7", "task": "a&b=é"}


@pytest.fixture
def plugins():
    return [hooks]


@pytest.fixture
def api(sim):
    return Api(sim)


def create(api, count, metadata=RUN):
    body = {"templateID": "base", "memory": False, "metadata": metadata}
    return [api.call("POST", "/sandboxes", body).body["sandboxID"] for _ in range(count)]


def outcomes(api, action, **body):
    report = api.call("POST", f"/groups/{action}", {"metadata": RUN} | body).body
    assert report["unansweredNodes"] == []
    assert report["complete"] == all("error" not in each for each in report["sandboxes"])
    return [each["error"]["code"] if "error" in each else each["outcome"] for each in report["sandboxes"]]


def test_only_the_group_is_paused_resumed_and_killed(sim, api):
    running, paused, hibernated = create(api, 3, RUN | {"more": "yes"})
    (other,) = create(api, 1, {"run": "7"})
    sim.do(Pause(paused))
    sim.do(Hibernate(hibernated))
    assert outcomes(api, "resume", timeout=77) == ["unchanged", "done", "unchanged"]
    assert sim.records()[paused].end_at == pytest.approx(sim.clock.time() + 77, abs=1)
    assert outcomes(api, "pause", memory=False) == ["done"] * 3
    assert sim.states() == {other: "running"} | dict.fromkeys((running, paused, hibernated), "paused")
    assert not any(record.paused_with_memory for record in sim.records().values())
    assert outcomes(api, "pause") == ["unchanged"] * 3
    assert outcomes(api, "kill") == ["done"] * 3
    assert (outcomes(api, "kill"), sim.states()) == ([], {other: "running"})


def test_each_fails_alone_and_a_repeat_finishes_the_rest(sim, api):
    create(api, 3)
    sim.calls.armed.append(Fault(Kind.FAIL, "database.save_records", "pause", skip=1))
    assert sorted(outcomes(api, "pause"), key=str) == [500, "done", "done"]
    assert sorted(outcomes(api, "pause")) == ["done", "unchanged", "unchanged"]
    sim.configure("capacity", max_vms=2)
    assert sorted(outcomes(api, "resume"), key=str) == [429, "done", "done"]


@pytest.mark.parametrize(("action", "outcome"), [("kill", "unchanged"), ("pause", "failed")])
def test_one_that_ends_meanwhile(sim, api, action, outcome):
    *_, last = create(api, PARALLEL_ON_A_NODE + 1)
    sim.calls.slow_s = {"database.add_ending": 1, "database.save_records": 1}
    call = api.begin("POST", f"/groups/{action}", {"metadata": RUN})
    sim.wait(0.1)
    sim.do(Kill(last))
    reported = sim.finish(call).body["sandboxes"][-1]
    assert (reported["sandboxID"], reported["outcome"]) == (last, outcome)


def test_few_are_changed_at_once_and_all_are_even_if_the_client_leaves(sim, api):
    create(api, PARALLEL_ON_A_NODE + 3)
    sim.calls.slow_s = {"database.save_records": 5}
    call = api.begin("POST", "/groups/pause", {"metadata": RUN})
    sim.wait(1)
    assert list(sim.states().values()).count("pausing") == PARALLEL_ON_A_NODE
    assert call.cancel()
    sim.wait_until(lambda: set(sim.states().values()) == {"paused"})


@pytest.mark.parametrize("action", ["pause", "resume", "kill"])
def test_a_request_that_could_select_too_much_is_refused(sim, api, action):
    (sandbox_id,) = create(api, 1)
    for body in (None, {}, {"metadata": {}}, {"metadata": None}, {"metadata": RUN, "state": "paused"}):
        assert api.call("POST", f"/groups/{action}", body).status == 400
    assert sim.states() == {sandbox_id: "running"}


def test_pages_reach_each_sandbox_once(sim, api):
    ids, body, pages = create(api, 5), {"metadata": RUN, "limit": 2, "nextToken": ""}, []
    while body["nextToken"] is not None:
        report = api.call("POST", "/groups/pause", body).body
        pages.append([each["sandboxID"] for each in report["sandboxes"]])
        body["nextToken"] = report.get("nextToken")
    assert pages == [sorted(ids)[:2], sorted(ids)[2:4], sorted(ids)[4:]]
    assert api.call("POST", "/groups/kill", {"metadata": RUN, "nextToken": "made up"}).status == 400
    assert len(sim.states()) == 5
