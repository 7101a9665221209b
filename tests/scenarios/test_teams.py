"""Two teams share a host."""

import json
from dataclasses import replace

import pytest
from e2b import AuthenticationException, Sandbox

from tests.images import stock
from tests.images.oci import digest_of, layer
from tests.images.tars import member
from tests.plugins.teams.real_teams import two_teams, walk_of
from tests.plugins.teams.walk import EVENTS
from tests.scenarios.shell import run

pytestmark = pytest.mark.portable


@pytest.fixture
def teams(host):
    with two_teams(host) as teams:
        yield teams


def test_no_route_lets_a_team_read_or_change_what_is_anothers(host, teams):
    red, blue = teams
    with host.configured(events=EVENTS):
        assert walk_of(red, blue, host).run() == []
    own, snapshot = f"/sandboxes/{blue.create().sandbox_id}", "owners-template"
    for request in (
        ("POST", f"{own}/rollback", {"snapshotID": snapshot}),
        ("GET", f"{own}/changes?since={snapshot}"),
        ("POST", f"{own}/grade", {"templateID": snapshot, "paths": ["/home"]}),
    ):
        assert blue.api(*request).status_code == 404


def test_a_key_from_the_cli_runs_sandboxes_up_to_its_quota_until_it_is_revoked(host, teams):
    made = json.loads(host.cli("key", "create", "--team", "red", "--name", "ann", "--expires", "1d", "--json").stdout)
    red, options = teams[0], host.sdk_options() | {"api_key": made["key"]}
    host.reload(teams={"quotas": {"red": {"sandboxes": 1}}})
    try:
        sandbox = Sandbox.create("base", **options)
        assert run(sandbox, "echo hi").strip() == "hi"
        refusal = red.api("POST", "/sandboxes", {"templateID": "base"})
        assert (refusal.status_code, "quota sandboxes is 1" in refusal.json()["message"]) == (429, True)
        assert host.cli("teams", AGENTENV_API_KEY=made["key"]).stdout.split()[-6:-3] == ["red", "1/1", "0"]
        assert 'agentenv_team_use{resource="sandboxes",team="red"} 1.0' in host.api("GET", "/metrics").text
    finally:
        host.reload()
    assert [sandbox.sandbox_id in host.cli("ls", AGENTENV_TEAM=team).stdout for team in ("", "red")] == [False, True]
    assert f"team=red caller='ann {made['id']}'" in host.log()
    host.agentenv("key", "revoke", made["id"])
    assert "revoked" in next(line for line in host.agentenv("key", "ls").splitlines() if made["id"] in line)
    with pytest.raises(AuthenticationException):
        Sandbox.create("base", **options)


@pytest.mark.full
def test_teams_share_what_anyone_can_pull_but_no_step_and_no_private_layer(host, registry, teams):
    red, blue = teams
    public = registry.publish("public:1", image := stock.busybox().plus(layer(member("public", b"for all"))))
    for team in teams:
        assert team.finish(team.api("POST", "/templates/pulls", {"image": public}).json())["status"] == "ready"
    assert host.sql("SELECT count(*), count(DISTINCT source) FROM templates WHERE image = ?", public) == [[2, 1]]
    assert registry.downloads_of(digest_of(image.layers[-1].blob)) == 1

    private = image.plus(layer(member("private", b"for red")))
    assert (
        red.finish(red.api("POST", "/templates/imports?name=own", content=private.saved()).json())["status"] == "ready"
    )
    forged = image.plus(replace(layer(member("other", b"")), diff_id=private.layers[-1].diff_id))
    report = blue.finish(blue.api("POST", "/templates/pulls", {"image": registry.publish("forged:1", forged)}).json())
    assert "wrong digest" in report["reason"]["message"]

    recipe = {"fromTemplate": "base", "steps": [{"type": "RUN", "args": ["echo step"]}]}
    reports = [team.build("built", **recipe) for team in (red, blue, red)]
    assert [(each["status"], "CACHED" in str(each["logs"])) for each in reports] == [("ready", False)] * 2 + [
        ("ready", True)
    ]
