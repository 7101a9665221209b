"""What the release stored is the default team's, under the key that the release made. Other teams see none of it."""

import json
from contextlib import chdir
from pathlib import Path

import pytest

from tests.hosts.host import API_KEY
from tests.plugins.teams.walk import EVENTS, Walk, add_small_things, new_key
from tests.released.home import agent_on_a_copy, without_additions
from tests.released.listings import released

IDS = {
    "team": "default",
    "sandbox": "paused00000000000000",
    "ended": "guestcrash0000000000",
    "snapshot": "saved",
    "template": "team/built",
    "build": "a59579eb-0000-4000-8000-000000000001",
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with agent_on_a_copy(tmp_path_factory.mktemp("teams")) as host:
        with chdir(host.folder):
            host.reconfigure(**host.lasting_settings, events=EVENTS)
        yield host


def test_no_route_lets_another_team_read_or_change_any_of_it(host):
    owner, stranger = new_key(host, "default"), new_key(host, "blue")
    ids = IDS | {"key": owner["id"]} | add_small_things(host, owner["key"], IDS["template"])
    assert Walk(host, owner["key"], stranger["key"], ids, {"team": "red"}).run(creates=False) == []


def test_it_is_all_there_under_the_key_that_the_release_made(tmp_path):
    with agent_on_a_copy(tmp_path) as host:
        config = Path(host.environment["AGENTENV_CONFIG"])
        config.write_text(config.read_text().replace(f'api_key = "{API_KEY}"', ""))
        with chdir(tmp_path):
            host.restart_agent()
        old_key, expected = released("home")["small_files"]["api_key"], released("replies")
        assert host.api("GET", "/snapshots").status_code == 401
        made = host.cli("key", "create", "--team", "red", "--json", AGENTENV_API_KEY=old_key)
        red = {"X-API-Key": json.loads(made.stdout)["key"]}
        found = {path: host.api("GET", path, headers={"X-API-Key": old_key}).json() for path in expected}
        assert without_additions(found, expected) == expected
        assert [each["templateID"] for each in host.api("GET", "/v2/templates", headers=red).json()] == ["base"]
