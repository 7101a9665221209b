"""The trainers' client, and the example that is built on it."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from agentenv_client import PlatformError, RolloutError, Sandbox
from tests.hosts.binaries import SDKS, sdk_site
from tests.hosts.host import REPOSITORY
from tests.hosts.local import inside
from tests.scenarios.vmm import vmm_pid

CLIENT = REPOSITORY / "client"
TOUR = Path(__file__).with_name("clients") / "trainer_tour.py"


def output_of(host, *argv, path=CLIENT):
    environment = os.environ | host.client_environment() | {"PYTHONPATH": str(path)}
    done = subprocess.run([sys.executable, *argv], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.portable
@pytest.mark.parametrize(
    ("release", "name"),
    [
        (SDKS[0], "Sandbox"),
        pytest.param(SDKS[0], "AsyncSandbox", marks=pytest.mark.full),
        pytest.param(SDKS[1], "Sandbox", marks=pytest.mark.full),
        pytest.param(SDKS[1], "AsyncSandbox", marks=pytest.mark.full),
    ],
)
def test_the_client_needs_only_the_sdk(host, release, name):
    with sdk_site(release) as site:
        assert output_of(host, "-S", TOUR, release, name, str(host.memory_mib), path=f"{site}:{CLIENT}") == "toured\n"


@pytest.mark.full_in_lab
def test_a_guests_crash_is_the_rollouts_fault_and_a_killed_vmm_the_platforms(host):
    crashing, victim = (Sandbox.create(timeout=3600, **host.sdk_options()) for _ in range(2))
    with pytest.raises(RolloutError, match="host_fault=true"):
        crashing.commands.run("echo '[reason=host_oom host_fault=true]' >&2; exit 1", timeout=0)
    with pytest.raises(RolloutError), crashing:
        crashing.commands.run("echo c >/proc/sysrq-trigger; sleep 1000", user="root", timeout=0)
    assert crashing.ending().reason == "guest_crash"

    waiting = victim.commands.run("sleep 1000", background=True, timeout=0)
    host.run("kill", "-KILL", vmm_pid(host, victim))
    for call in (waiting.wait, lambda: victim.files.read("/etc/hostname"), victim.pause, victim.changes):
        with pytest.raises(PlatformError) as caught:
            call()
        assert caught.value.ending.host_fault


def bash(script):
    return f"```bash\n{script}\n```"


SORTS = "def median(values):\n    return sorted(values)[len(values) // 2]\n"
HOST_FAILS = "the host fails it"
ANSWERS = {
    "```python\nfrom statistics import median\nprint('a line of its own', end='')\n```": 1.0,
    bash("echo 'print(99)' >test_stats.py"): 0.5,
    HOST_FAILS: None,
}
MORE_ANSWERS = {
    bash(f"cat >stats.py <<END\n{SORTS}END\nsleep 1000"): 0.75,
    "```python\nwhile True: print(1)\n```": 0.0,
    bash("sudo sh -c 'echo c >/proc/sysrq-trigger'"): 0.0,
}
"""Two of these wait for a timeout."""


@contextmanager
def scripted_model(host, answers):
    """Each sandbox gets one of the answers, at every turn. Yields the port, and the answers by sandbox."""
    given, unused, lock = {}, list(answers), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (self.path, request["model"]) == ("/v1/chat/completions", "scripted")
            with lock:
                if (sandbox_id := self.headers["Agentenv-Sandbox-Id"]) not in given:
                    given[sandbox_id] = unused.pop()
            if given[sandbox_id] == HOST_FAILS:
                host.run("kill", "-KILL", vmm_pid(host, Sandbox.connect(sandbox_id, **host.sdk_options())))
                return
            body = json.dumps({"choices": [{"message": {"role": "assistant", "content": given[sandbox_id]}}]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with inside(host.namespace, lambda: ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port, given
        finally:
            server.shutdown()


@pytest.mark.portable
def test_the_example_scores_each_rollout_by_its_code_alone_and_masks_the_hosts_failure(host, amount):
    answers = amount(ANSWERS, ANSWERS | MORE_ANSWERS, lab=None)
    with (
        scripted_model(host, answers) as (port, given),
        host.configured(gateway={"services": {"inference": f"http://127.0.0.1:{port}"}}),
    ):
        options = "--model=scripted", f"--url=http://inference.internal:{port}/v1", f"--timeout={int(90 * host.scale)}"
        lines = output_of(host, REPOSITORY / "examples/group_rollouts.py", *options, f"--count={len(answers)}")
        assert (host.states(), host.api("GET", "/snapshots").json()) == ({}, [])
    scored = [reward for reward in answers.values() if reward is not None]
    assert len(given) == len(lines.splitlines()) == len(answers), lines
    for sandbox_id, answer in given.items():
        (line,) = (line for line in lines.splitlines() if sandbox_id in line)
        reward, usual = answers[answer], sum(scored) / len(scored)
        expected = "masked" if reward is None else f"reward {reward:.2f}  advantage {reward - usual:+.2f}"
        assert line.startswith(expected), lines
