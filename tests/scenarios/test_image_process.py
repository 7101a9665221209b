"""An image's ENTRYPOINT, CMD and HEALTHCHECK, through the SDK and the CLI."""

import json

import pytest
from e2b import CommandExitException, Sandbox, Template

from tests.images import stock
from tests.images.docker import running_docker
from tests.images.oci import layer
from tests.images.tars import directory, member
from tests.scenarios.shell import run

pytestmark = pytest.mark.full_in_lab

READY = {"agentenv.process": "ready"}
SERVE = b"""#!/bin/sh
echo "$(id -u) $PWD $WORD $*"
echo warning >&2
echo start >>starts
sleep 1
mkfifo /dev/shm/stop
read code </dev/shm/stop
exit $code
"""
SERVER = {
    "Entrypoint": ["/serve"],
    "Cmd": ["by default"],
    "User": "12",
    "WorkingDir": "/work",
    "Env": ["WORD=image"],
    "Healthcheck": {"Test": ["CMD-SHELL", "test -p /dev/shm/stop"], "Interval": 30 * 10**9},
}


def image_with(**settings):
    files = layer(directory("bin"), directory("etc"), member("serve", SERVE, mode=0o755), directory("work", uid=12))
    return stock.busybox().plus(files, **settings)


@pytest.fixture
def server(registry):
    return registry.publish("server:1", image_with(**SERVER))


def status(host, sandbox, *options):
    return json.loads(host.agentenv("process", "status", "--json", *options, sandbox.sandbox_id))


def route(host, sandbox):
    return host.api("GET", f"/sandboxes/{sandbox.sandbox_id}/process")


def test_hook_start_runs_it_until_ready_and_its_output_and_status_outlast_a_pause_a_fork_and_the_agent(host, server):
    sandbox = host.create(server, metadata=READY, envs={"WORD": "create"})
    assert sandbox.files.exists("/dev/shm/stop")
    sandbox.pause()
    assert route(host, sandbox).status_code == 409
    (child,) = sandbox.connect().fork(timeout=3600)
    host.restart_agent()

    run(child, "echo 7 >/dev/shm/stop")
    with pytest.raises(CommandExitException) as ended:
        child.commands.connect(1, timeout=0).wait()
    printed = "12 /work create by default\n", "warning\n"
    assert (ended.value.exit_code, ended.value.stdout, ended.value.stderr) == (7, *printed)
    assert status(host, child, "--wait", "exit")["exitCode"] == 7
    found, logs = route(host, sandbox).json(), host.cli("process", "logs", sandbox.sandbox_id[:8])
    assert (found["state"], found["health"], logs.stdout, logs.stderr) == ("running", "healthy", *printed)
    assert sandbox.files.read("/work/starts") == "start\n"


def test_hook_operations_say_that_by_default_nothing_runs(host, server):
    sandbox = host.create(server)
    assert (route(host, sandbox).status_code, sandbox.files.list("/work")) == (404, [])
    assert "/sandboxes/{id}/process/output" in host.api("GET", "/openapi.json").json()["paths"]


def test_a_create_whose_process_fails_says_why_and_leaves_no_sandbox(host, server):
    for entrypoint, code, reason in (
        ("", 400, "no ENTRYPOINT or CMD"),
        ("absent", 400, "cannot start 'absent'"),
        ("sh -c 'echo no password; exit 4'", 422, r"status 4 before it was ready; its last output: 'no password\n'"),
    ):
        body = {"templateID": server, "metadata": {"agentenv.process.entrypoint": entrypoint}}
        reply = host.api("POST", "/sandboxes", body)
        assert (reply.status_code, reason in reply.json()["message"]) == (code, True), reply.text
    assert host.states() == {}


def test_a_template_has_it_running_in_its_capture(host, server):
    template = Template().from_image(server).set_user("12").set_start_cmd("agentenv.process built", "")
    Template.build(template, "served", cpu_count=1, memory_mb=host.memory_mib, **host.sdk_options())
    sandbox = host.create("served")
    found = route(host, sandbox).json()
    assert (found["command"], found["health"]) == (["/serve", "built"], "healthy")
    reply = host.api("POST", "/sandboxes", {"templateID": "served", "metadata": READY})
    assert (reply.status_code, "already has the image's process" in reply.text) == (409, True)


@pytest.mark.full
def test_it_starts_afresh_after_a_rollback_to_the_template_and_after_a_boot(host, server):
    sandbox_id = host.agentenv("process", "run", "--detach", server).strip()
    host.agentenv("rollback", sandbox_id, server)
    sandbox = Sandbox.connect(sandbox_id, timeout=3600, **host.sdk_options())
    assert status(host, sandbox, "--wait", "ready")["health"] == "healthy"
    host.agentenv("pause", "--disk-only", sandbox_id)
    assert status(host, sandbox.connect(), "--wait", "ready")["health"] == "healthy"
    assert sandbox.files.read("/work/starts") == "start\nstart\n"


@pytest.mark.full
def test_the_command_line_gives_what_docker_run_gives(host, registry, tmp_path_factory):
    report = 'echo "$(id -u) $PWD $WORD $0 $*"; echo warning >&2; exit 3'
    image = image_with(**SERVER | {"Entrypoint": ["sh", "-c", report]})
    cases = [
        ([], []),
        (["-e", "WORD=run", "-u", "0", "-w", "/new"], ["one", "--and two"]),
        (["--entrypoint", "echo"], []),
        (["--entrypoint", ""], ["echo", "alone"]),
    ]
    name = registry.publish("reporter:1", image)
    with running_docker(tmp_path_factory.mktemp("docker")) as docker:
        loaded = docker.load(image)
        for options, arguments in cases:
            theirs = docker("run", "--rm", *options, loaded, *arguments)
            ours = host.cli("process", "run", *options, name, *arguments)
            assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, theirs.stdout, theirs.stderr)
    assert host.states() == {}
