"""What a plugin can do through the hooks, and what a broken one cannot."""

from pathlib import Path

import pytest
from e2b import SandboxException

from tests.hosts.plugins import installed
from tests.scenarios.shell import at_once, run

pytestmark = pytest.mark.portable

QUICK_REVIEWS = {"plugins": {"review_timeout_s": 1}}


@pytest.fixture(scope="module", autouse=True)
def probe(host, baseline):
    with installed(host, Path(__file__).with_name("plugins") / "probe.py") as folder:
        yield folder


def create(host, **metadata):
    return host.api("POST", "/sandboxes", {"templateID": "base", "metadata": metadata})


def report(host):
    return host.api("GET", "/plugins/probe/report").raise_for_status().json()


def test_hook_review_amends_a_create_and_vetoes_each_action(host):
    with pytest.raises(SandboxException, match="403: no create today"):
        host.create(metadata={"create": "deny"})

    sandbox = host.create(metadata={"create": "amend", "fork": "deny", "resume": "amend"}, envs={"OWN": "kept"})
    assert run(sandbox, "echo $OWN $ADDED") == "kept yes\n"
    info = sandbox.get_info()
    assert 777 <= (info.end_at - info.started_at).total_seconds() < 3600
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert (
        host.api("POST", f"{path}/fork", {"count": 2}).json()
        == [{"error": {"code": 403, "message": "no fork today"}}] * 2
    )
    sandbox.pause()
    assert host.api("POST", f"{path}/resume").status_code == 403
    assert "a resume cannot be amended" in host.whole_log()
    assert host.states() == {sandbox.sandbox_id: "paused"}


@pytest.mark.parametrize("failure", ["raise", "exit", "hang", "nonsense", "mistype"])
def test_hook_review_denies_when_it_fails(host, failure):
    host.reload(**QUICK_REVIEWS)
    reply = create(host, create=failure)
    host.reload()
    assert reply.status_code == 403
    assert "the review by the plugin probe" in reply.json()["message"]
    assert host.states() == {}
    assert "\nERROR forged" not in host.whole_log()


def test_hook_review_holds_a_limit_in_a_burst_and_in_a_fork(host):
    host.reload(probe={"most": 3})
    try:
        replies = at_once(lambda _: create(host), range(8))
        assert sorted(reply.status_code for reply in replies) == [201] * 3 + [429] * 5
        parent, *others = host.states()
        host.agentenv("pause", *others)
        outcomes = host.api("POST", f"/sandboxes/{parent}/fork", {"count": 4}).json()
        assert ["sandbox" in outcome for outcome in outcomes] == [True, True, False, False]
        assert host.api("POST", f"/sandboxes/{others[0]}/resume").status_code == 429
    finally:
        host.reload()


@pytest.mark.parametrize(("behaviour", "complaint"), [("raise", "failed"), ("hang", "has not returned")])
def test_hook_observe_sees_all_in_order_and_harms_nothing(host, behaviour, complaint):
    sandbox = host.create(metadata={"observe": behaviour})
    sandbox.pause()
    assert run(sandbox.connect(), "echo unharmed") == "unharmed\n"
    sandbox.kill()
    host.wait(lambda: f"the observer of the plugin probe {complaint}" in host.whole_log())
    if behaviour == "hang":
        assert host.api("POST", "/plugins/probe/release").json() == {"code": 404, "message": "released"}

    states = ["starting", "running", "pausing", "paused", "resuming", "running", "gone"]
    expected = [[sandbox.sandbox_id, *change, None] for change in zip([None, *states], states, strict=False)]
    expected[-1][-1] = "killed"
    host.wait(lambda: report(host)["seen"][-len(states) :] == expected)


def test_hook_routes_are_behind_the_key_and_see_the_sandboxes(host, sandbox):
    assert report(host)["states"] == {sandbox.sandbox_id: "running"}
    assert host.api("GET", "/plugins/probe/report", headers={}).status_code == 401


def test_hook_checks_show_in_doctor_and_keep_the_agent_from_starting(host, probe):
    assert "ok    probe: a licence" in host.run("agentenv", "doctor")
    (probe / "revoked").touch()
    doctor, serve = host.execute(["agentenv", "doctor"]), host.execute(["agentenv", "serve"])
    (probe / "revoked").unlink()
    assert (doctor.returncode, serve.returncode) == (1, 1)
    assert "plugins: NOT READY" in doctor.stdout
    assert serve.stderr.endswith("the plugin probe needs a licence\nHint: renew it\n")
