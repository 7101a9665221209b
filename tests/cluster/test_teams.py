"""Keys, owners and quotas hold through any node."""

import pytest

from tests.plugins.teams.real_teams import two_teams, walk_of
from tests.scenarios.shell import at_once

pytestmark = pytest.mark.full
BASE = {"templateID": "base", "timeout": 3600}


@pytest.fixture
def teams(nodes):
    with two_teams(nodes[0]) as teams:
        yield teams


def test_no_route_of_a_second_node_lets_a_team_read_or_change_what_is_anothers(nodes, teams):
    (a, b, c), (red, blue) = nodes, teams
    walk = walk_of(red, blue, b, {"Agentenv-Node": a.id})
    # Until it is stored, another node describes less of it.
    assert red.api("GET", "/snapshots/owners-snapshot?waitForStored=100", through=b).json()["stored"]
    assert walk.run() == []

    path, on_c = f"/sandboxes/{walk.ids['sandbox']}", {"Agentenv-Node": c.id}
    red.api("POST", f"{path}/pause").raise_for_status()
    assert red.api("GET", f"{path}?waitForStored=100").json()["stored"]
    assert blue.api("POST", f"{path}/resume", {}, through=b, headers=on_c).status_code == 404
    assert red.api("GET", path).json()["clientID"] == a.id
    assert red.api("POST", f"{path}/resume", {}, through=b, headers=on_c).json()["clientID"] == c.id
    assert [team.api("GET", path, through=b).status_code for team in teams] == [200, 404]

    red.api("PATCH", "/v2/templates/owners-template", {"public": True}).raise_for_status()
    blue.api("POST", "/sandboxes", {"templateID": "red/owners-template"}, through=b, headers=on_c).raise_for_status()
    assert blue.api("POST", "/groups/kill", {"metadata": walk.metadata}, through=b).json()["sandboxes"] == []
    assert len(red.api("POST", "/groups/kill", {"metadata": walk.metadata}, through=b).json()["sandboxes"]) == 1


def test_a_quota_and_a_revocation_are_for_all_nodes(nodes, teams):
    def create(node):
        return red.api("POST", "/sandboxes", BASE, through=node, headers={"Agentenv-Node": "self"})

    red = teams[0]
    try:
        for node in nodes:
            node.reload(teams={"quotas": {"red": {"sandboxes": 2}}})
        replies = at_once(create, nodes * 2)
        assert sorted(reply.status_code for reply in replies) == [201] * 2 + [429] * 4
        assert [red.api("GET", "/teams", through=node).json()[0]["use"]["sandboxes"] for node in nodes] == [2] * 3
        made = next(reply.json() for reply in replies if reply.is_success)
        red.api("DELETE", f"/sandboxes/{made['sandboxID']}").raise_for_status()
        other = next(node for node in nodes if node.id != made["clientID"])
        other.wait(lambda: create(other).is_success, what="the freed place")
    finally:
        for node in nodes:
            node.reload()
    nodes[0].api("DELETE", f"/api-keys/{red.key_id}").raise_for_status()
    for node in nodes:
        node.wait(lambda node=node: red.api("GET", "/teams", through=node).status_code == 401, what="the revocation")
