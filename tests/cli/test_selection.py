"""Selecting sandboxes and snapshots by metadata and age. The home's sandboxes are stopped, and years old."""

import json

import pytest

from agentenv_plugins.cli import selection

HIBERNATED, PAUSED, PAUSED_DISK = "hibernated0000000000", "paused00000000000000", "pauseddisk0000000000"


def listed(cli, *arguments):
    return [line.split()[0] for line in cli(*arguments).out.splitlines()[1:]]


def test_ls_needs_every_condition_to_hold(cli):
    assert listed(cli, "ls", "-m", "team=red", "-m", "task=paused", "--older-than", "7d") == [PAUSED]
    assert listed(cli, "ls", "-m", "team=red", "--state", "running") == [HIBERNATED]
    assert listed(cli, "ls", "-m", "team=blue", "-m", "task=paused") == []
    assert listed(cli, "ls", "--older-than", "99999d") == []


@pytest.mark.parametrize("command", [("kill",), ("snapshot", "prune")], ids=" ".join)
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ((), 2),
        (("--dry-run",), 2),
        (("--state", "paused"), 2),
        (("-m", ""), 2),
        (("-m", "team"), 2),
        (("-m", "=red"), 2),
        (("-m", "team=blue", "-m", "team=red"), 2),
        (("-m", "team=red", PAUSED), 2),
        (("--dry-run", PAUSED), 2),
        *((("--older-than", age), 2) for age in ("", "d", "0d", "7", "-7d", "7 days", "1.5h")),
        (("-m", "taem=red"), 1),
        (("-m", "team="), 1),
        (("-m", "team=red&task=paused"), 1),
        (("--older-than", "99999999d"), 0),
    ],
    ids=str,
)
def test_a_mistake_deletes_nothing(cli, command, arguments, status):
    before = cli("tree").out
    assert cli(*command, *arguments, status=status).out == ""
    assert cli("tree").out == before


def test_an_agent_that_ignores_the_filter_does_not_have_everything_pruned(cli, monkeypatch):
    monkeypatch.setattr(selection, "metadata_filter", lambda metadata: "")
    assert "no snapshot has the metadata run=7" in cli("snapshot", "prune", "-m", "run=7", status=1).error


def test_snapshots_keep_their_sandboxs_metadata_and_are_pruned_by_it(host, cli):
    old = listed(cli, "snapshot", "ls")
    for sandbox, name in ((PAUSED_DISK, "one"), (PAUSED_DISK, "two"), (PAUSED, "three")):
        cli("snapshot", "create", sandbox, "--name", name)
    by_task = "-m", "task=pauseddisk", "-m", "team=red"
    assert cli("kill", *by_task, "--dry-run").words == [PAUSED_DISK]
    assert cli("kill", *by_task, "--state", "running").words == []
    assert cli("kill", *by_task, "--state", "paused", "--older-than", "1h").words == [PAUSED_DISK]
    assert host.states().keys() >= {PAUSED, HIBERNATED}
    assert PAUSED_DISK not in host.states()

    assert listed(cli, "snapshot", "ls", *by_task) == ["two:default", "one:default"]
    assert listed(cli, "snapshot", "ls", "-m", "team=red", "--sandbox", PAUSED) == ["three:default"]
    assert [item["metadata"] for item in host.api("GET", "/snapshots?metadata=team%3Dred&name=one").json()] == [
        {"team": "red", "task": "pauseddisk"}
    ]
    assert cli("snapshot", "prune", *by_task, "--older-than", "1h").words == []
    assert cli("snapshot", "prune", "--older-than", "1h", "--dry-run").words == old
    assert json.loads(cli("snapshot", "prune", *by_task, "--json").out) == [
        {"target": "two:default"},
        {"target": "one:default"},
    ]
    assert listed(cli, "snapshot", "ls") == ["three:default", *old]


def test_a_prune_keeps_a_snapshot_that_took_a_selected_name_meanwhile(host, cli, monkeypatch):
    def take():
        host.api("POST", f"/sandboxes/{PAUSED}/snapshots", {"name": "reused"}).raise_for_status()

    def late(targets, *arguments, **options):
        take()
        delete_each(["reused:default"], *arguments, **options)

    take()
    delete_each = selection.delete_each
    monkeypatch.setattr(selection, "delete_each", late)
    assert "taken anew" in cli("snapshot", "prune", "-m", "task=paused", status=1).error
    cli("snapshot", "rm", "reused")


def test_the_released_tables_get_sizes_only_when_asked(cli):
    assert cli("snapshot", "ls").out.splitlines()[0].split() == ["SNAPSHOT", "SANDBOX", "TAKEN"]
    rows = {line.split()[0]: line.split()[-3:] for line in cli("snapshot", "ls", "--size").out.splitlines()}
    assert (rows["SNAPSHOT"], rows["theirs:default"]) == (["DISK", "MEMORY", "FREEABLE"], ["-"] * 3)
    assert rows["saved:default"][-1] == "MiB"
    assert listed(cli, "df") == ["templates", "cache", "snapshots", "sandboxes", "other", "free"]
    assert {"saved:default", PAUSED, "FREEABLE"} <= set(cli("df", "-v").words) - {"theirs:default"}


def test_a_damaged_snapshot_is_still_listed(host, cli):
    of_saved = "WHERE id = (SELECT snapshot_id FROM templates WHERE name = 'saved')"
    host.sql(f"UPDATE snapshots SET manifest = '!' || manifest {of_saved}")
    try:
        assert "saved:default" in cli("df", "-v").words
        assert "saved:default" in listed(cli, "snapshot", "ls", "--size")
    finally:
        host.sql(f"UPDATE snapshots SET manifest = substr(manifest, 2) {of_saved}")
