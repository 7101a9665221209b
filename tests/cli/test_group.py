"""`agentenv group`, on a home whose sandboxes are stopped."""

import json

from tests.cli.test_selection import HIBERNATED, PAUSED, PAUSED_DISK


def test_a_mistake_changes_nothing(host, cli):
    before = host.states()
    assert "give --metadata" in cli("group", "kill", status=2).error
    assert "no sandbox has the metadata taem=red" in cli("group", "kill", "-m", "taem=red", status=1).error
    assert host.states() == before


def test_each_sandbox_is_reported(host, cli):
    cli("drain")
    failed = cli("group", "resume", "-m", "task=paused", status=1)
    assert (failed.words[3:5], "1 of 1 sandboxes failed" in failed.error) == ([PAUSED, "failed"], True)
    assert cli("group", "pause", "-m", "task=paused").words == ["ID", "OUTCOME", "ERROR", PAUSED, "unchanged", "-"]
    report = json.loads(cli("group", "kill", "-m", "team=red", "--json").out)
    done = {each["sandboxID"] for each in report["sandboxes"] if each["outcome"] == "done"}
    assert done >= {HIBERNATED, PAUSED, PAUSED_DISK}
    assert not done & host.states().keys()
