"""The `agentenv` command, against a running agent."""

import json

import pytest

pytestmark = pytest.mark.portable


@pytest.fixture
def agentenv(host):
    def call(*arguments):
        done = host.cli(*arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return call


def test_create_ls_exec_and_kill(host, agentenv):
    sandbox_id = agentenv("create").strip()
    header, row = agentenv("ls").splitlines()
    assert header.split()[:3] == ["ID", "STATE", "TEMPLATE"]
    assert row.split()[:3] == [sandbox_id, "running", "base"]

    assert agentenv("exec", sandbox_id[:6], "printf", "%s|", "$HOME", "a b", "-u") == "$HOME|a b|-u|"
    assert agentenv("exec", "-u", "root", "-w", "/etc", sandbox_id, "--", "sh", "-c", "id -un; pwd") == "root\n/etc\n"
    failed = host.cli("exec", sandbox_id, "sh", "-c", "echo out; echo err >&2; exit 7")
    assert (failed.returncode, failed.stdout, failed.stderr) == (7, "out\n", "err\n")
    absent = host.cli("exec", sandbox_id, "no-such-program")
    assert absent.returncode == 1
    assert "no-such-program" in absent.stderr

    partly = host.cli("kill", "0absent", sandbox_id)
    assert (partly.returncode, partly.stderr) == (1, "Error: no sandbox's id starts with '0absent' (see agentenv ls)\n")
    assert json.loads(agentenv("ls", "--json")) == []


def test_create_takes_a_sandboxs_options_and_its_snapshots_are_pruned_by_its_metadata(host, agentenv):
    label = "run=a&b=%41 é"
    assert "at most 65536 MiB" in host.refusal("run", "--memory-mib", "70000", "base", "true")
    assert "cpuCount" in host.refusal("create", "--cpu-count", "99")
    options = "-m", label, "-m", "team=", "-e", "A=b=c", "--disk-mib", "20480", "--no-internet"
    sandbox_id = agentenv("create", *options).strip()
    described = json.loads(agentenv("inspect", "--json", sandbox_id))
    assert described["metadata"] == {"run": "a&b=%41 é", "team": ""}
    assert (described["diskSizeMB"], described["allowInternetAccess"]) == (20480, False)
    assert agentenv("exec", sandbox_id, "printenv", "A") == "b=c\n"

    agentenv("snapshot", "create", sandbox_id, "--name", "mark", "--disk-only")
    assert agentenv("kill", "-m", label) == f"{sandbox_id}\n"
    assert agentenv("snapshot", "prune", "-m", label) == "mark:default\n"
    assert (host.states(), host.api("GET", "/snapshots").json()) == ({}, [])


def test_pause_resume_fork_rollback_and_snapshots(host, agentenv, sandbox):
    sandbox_id = sandbox.sandbox_id
    sandbox.files.write("note", "first")
    assert agentenv("snapshot", "create", sandbox_id, "--name", "mark") == "mark:default\n"
    assert agentenv("snapshot", "ls", "--sandbox", sandbox_id[:6]).splitlines()[1].split()[:2] == [
        "mark:default",
        sandbox_id,
    ]
    sandbox.files.write("note", "second")

    agentenv("pause", sandbox_id)
    assert not sandbox.is_running()
    for command in (("exec", sandbox_id[:6], "true"), ("cp", f"{sandbox_id}:note", "/dev/null")):
        assert host.refusal(*command) == f"sandbox {sandbox_id} is paused\nHint: agentenv resume {sandbox_id}\n"
    agentenv("resume", sandbox_id)
    children = agentenv("fork", sandbox_id, "--count", "2").split()
    assert [agentenv("exec", child, "cat", "note") for child in children] == ["second", "second"]

    agentenv("rollback", sandbox_id, "mark")
    assert sandbox.files.read("note") == "first"
    agentenv("snapshot", "rm", "mark")
    assert json.loads(agentenv("snapshot", "ls", "--json")) == []


def test_snapshot_rm_deletes_only_the_snapshots_that_it_is_given(host, agentenv, sandbox):
    for name in ("mark:1", "mark:2", "other"):
        agentenv("snapshot", "create", sandbox.sandbox_id, "--name", name)
    for name in ("base", "", ":"):
        assert f"there is no snapshot {name!r}" in host.refusal("snapshot", "rm", name)
    agentenv("snapshot", "rm", "mark")
    assert [item["snapshotID"] for item in json.loads(agentenv("snapshot", "ls", "--json"))] == ["other:default"]
    agentenv("snapshot", "rm", "other:default")


def test_a_wrong_key_gets_a_hint(host):
    done = host.cli("ls", AGENTENV_API_KEY="wrong")
    assert (done.returncode, done.stderr) == (1, "Error: the X-API-Key header is wrong\nHint: set AGENTENV_API_KEY\n")


def test_setup_again_changes_nothing_with_or_without_an_agent(host):
    def layers():
        return host.run("ls", "-l", host.home / "layers")

    before = layers()
    assert host.run("agentenv", "setup") == f"{host.home} is ready.\n"
    host.stop_agent()
    try:
        assert host.run("agentenv", "setup") == f"{host.home} is ready.\n"
    finally:
        host.start_agent()
    assert layers() == before


def test_a_second_agent_keeps_out_of_the_home(host):
    done = host.execute(["agentenv", "serve"])
    assert done.returncode == 1
    assert f"Error: another agent is using {host.home}\nHint: stop it first" in done.stderr


def test_doctor_passes_and_warns_of_emulation(host):
    lines = host.run("agentenv", "doctor").splitlines()
    assert {"host: ready", "supervisor: process", "vmm: qemu", "storage: fuse"} <= set(lines)
    assert any("qemu: KVM" in line and "not a security boundary" in line for line in lines)
