"""A mistake gets an error that names the fix, and costs nothing."""

import pytest

_COPY = """
    INSERT INTO templates SELECT ?, ?, snapshot_id, source, sandbox_id, NULL, '', 0, NULL, 0 FROM templates
    WHERE name = ?
"""


def references(host):
    return {reference for (reference,) in host.sql("SELECT name || ':' || tag FROM templates")}


def test_template_rm_deletes_no_snapshot_and_snapshot_rm_no_template(host, cli):
    before = references(host)
    for tag, original in (("image", "team/built"), ("other", "team/built"), ("snapshot", "saved")):
        host.sql(_COPY, "mixed", tag, original)
    for name in ("saved", "saved:default", "mixed:snapshot"):
        assert "is a snapshot, not a template (use agentenv snapshot rm)" in cli("template", "rm", name, status=1).error
    for name in ("mixed:", "", ":image"):
        assert "has an empty name or tag" in cli("template", "rm", name, status=1).error
    assert "use agentenv template rm" in cli("snapshot", "rm", "mixed:image", status=1).error
    assert "did you mean saved?" in cli("snapshot", "rm", "svaed", status=1).error
    assert "did you mean team/built:v2?" in cli("template", "rm", "team/biult", status=1).error

    cli("template", "rm", "mixed:other")
    assert references(host) - before == {"mixed:image", "mixed:snapshot"}
    cli("template", "rm", "mixed")
    assert references(host) - before == {"mixed:snapshot"}
    host.api("DELETE", "/templates/mixed").raise_for_status()  # as the SDKs delete a snapshot
    assert references(host) == before


def test_a_command_in_an_ended_sandbox_says_why_it_ended(cli):
    assert "reason=guest_crash" in cli("exec", "guestcr", "true", status=1).error


def test_advice_for_the_api_is_put_in_the_commands_words(cli):
    assert "is --from-disk" in cli("rollback", "paused0", "saved", "--from-disk", status=1).error


@pytest.mark.parametrize("command", [("snapshot", "ls", "--sandbox"), ("events",)])
def test_an_empty_id_does_not_stand_for_every_sandbox(cli, command):
    assert "no sandbox's id starts with ''" in cli(*command, "", status=1).error


def test_every_list_refuses_a_filter_that_it_does_not_have(host):
    document = host.api("GET", "/openapi.json").json()
    lists = [
        path
        for path, methods in document["paths"].items()
        for content in methods.get("get", {}).get("responses", {}).get("200", {}).get("content", {}).values()
        if content["schema"].get("type") == "array"
    ]
    assert {"/v2/sandboxes", "/snapshots", "/v2/templates", "/events", "/nodes"} <= set(lists)
    for path in lists:
        reply = host.api("GET", path.replace("{id}", "x") + "?run=7")
        assert (reply.status_code, "no parameter 'run'" in reply.text) == (400, True), path
    assert "did you mean metadata?" in host.api("GET", "/v2/sandboxes?metadat=run%3D7").text
    assert host.api("GET", "/v2/sandboxes?metadata=run%3D7%26run%3D8").status_code == 400
    assert host.api("GET", "/snapshots?name=:").json() == []
    assert host.api("GET", "/v2/templates?teamID=any").json() == host.api("GET", "/v2/templates").json()
