"""E2B's own CLI, unmodified, and pointed at the agent by its environment alone."""

import json
import os
import re
import subprocess
import termios
from contextlib import suppress

import pytest

from agentenv_plugins.debian.build_cache import cached
from tests.hosts.host import CACHE

pytestmark = pytest.mark.portable

RELEASE = "2.19.0"
NEEDS_A_BROWSER = {"auth login"}


class Cli:
    def __init__(self, host, program, folder):
        self.used = []
        self._program, self._timeout_s = program, 120 * host.scale
        own = {"PATH": os.environ["PATH"], "HOME": str(folder), "NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"}
        self._options = {"env": own | host.client_environment(), "cwd": folder, "text": True}

    def start(self, command, *arguments, **streams):
        self.used.append(command)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        return subprocess.Popen(["node", self._program, *command.split(), *arguments], **self._options, **streams)

    def finish(self, process, stdin=None, status=0):
        with process:
            try:
                output, errors = process.communicate(stdin, self._timeout_s)
            finally:
                process.kill()
        assert process.returncode == status, f"{output}{errors}"
        return output

    def __call__(self, command, *arguments, stdin=None, status=0):
        return self.finish(self.start(command, *arguments), stdin, status)

    def json(self, command, *arguments):
        return json.loads(self(command, *arguments, "--format", "json"))

    def in_a_terminal(self, typed, command, *arguments):
        ours, theirs = os.openpty()
        with open(ours, "r+b", buffering=0) as terminal:
            termios.tcsetwinsize(theirs, (24, 200))
            process, shown = self.start(command, *arguments, stdin=theirs, stdout=theirs), b""
            os.close(theirs)
            terminal.write(typed.encode())
            self.finish(process)
            with suppress(OSError):  # which is how a terminal ends
                while chunk := terminal.read(4096):
                    shown += chunk
        return shown.decode()

    def commands(self, *groups):
        """Those that its help lists in these groups."""
        listings = {group: self(group, "--help").partition("\nCommands:\n")[2] for group in groups}
        found = {
            f"{group} {name}".strip() for group, text in listings.items() for name in re.findall(r"(?m)^  (\w+)", text)
        }
        return {name for name in found if not name.endswith("help")}


@pytest.fixture
def e2b(host, tmp_path):
    def install(output, _):
        options = "--silent", "--ignore-scripts", "--no-audit", f"--prefix={output}"
        subprocess.run(["npm", "install", *options, f"@e2b/cli@{RELEASE}"], check=True)

    with cached(CACHE / "e2b-cli", RELEASE, install) as project:
        yield Cli(host, project / "node_modules/.bin/e2b", tmp_path)


def test_every_command_for_sandboxes(host, e2b):
    sandbox_id = e2b("sandbox create", "--detach", "--timeout", "3600").strip()
    following = e2b.start("sandbox logs", sandbox_id, "--follow", "--format", "json")
    assert [each["sandboxId"] for each in e2b.json("sandbox list")] == [sandbox_id]
    assert e2b.json("sandbox info", sandbox_id)["state"] == "running"
    assert (
        e2b("sandbox exec", "--user", "root", sandbox_id, "tee /dev/console; exit 3", stdin="hi\n", status=3) == "hi\n"
    )
    assert "=42=" in e2b.in_a_terminal("echo =$((6 * 7))=; exit\n", "sandbox connect", sandbox_id)
    assert json.loads(e2b("sandbox metrics", sandbox_id, "--format", "json"))["cpuCount"] == 1

    assert "saved" in e2b("sandbox snapshot create", sandbox_id, "--name", "saved")
    assert [each["snapshotId"] for each in e2b.json("sandbox snapshot list", sandbox_id)] == ["saved:default"]
    assert "has been deleted" in e2b("sandbox snapshot delete", "saved:default")
    e2b("sandbox pause", sandbox_id)
    assert host.states() == {sandbox_id: "paused"}
    logged = [json.loads(line) for line in e2b.finish(following).splitlines() if line]
    assert [each["message"].strip() for each in logged if each["logger"] == "console"].count("hi") == 1
    e2b("sandbox resume", sandbox_id)
    assert host.states() == {sandbox_id: "running"}
    assert "Killed 1" in e2b("sandbox kill", "--all")
    assert "a client killed it" in e2b("sandbox logs", sandbox_id)
    assert [each["templateID"] for each in e2b.json("template list")] == ["base"]

    assert e2b.commands("sandbox", "sandbox snapshot") - set(e2b.used) == set()


@pytest.mark.full
def test_every_other_command_that_needs_no_browser(host, e2b, tmp_path):
    def listed():
        return {each["templateID"]: each["public"] for each in e2b.json("template list")}

    (tmp_path / "greeting").write_text("built by the CLI\n")
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nCOPY greeting /greeting\nRUN cp /greeting /copied\n")
    e2b("template create", "app", "--cpu-count", "1", "--memory-mb", str(host.memory_mib))
    assert "built by the CLI" in e2b.in_a_terminal("cat /copied; exit\n", "sandbox create", "app")
    assert re.search(rf"Private\W+app\W+app\W+1\W+{host.memory_mib}\W", e2b("template list"))
    assert "Published as: app" in e2b("template publish", "app", "--yes")
    assert listed()["app"] is True
    e2b("template unpublish", "app", "--yes")
    assert listed()["app"] is False
    e2b("template delete", "app", "--yes")
    assert list(listed()) == ["base"]

    # These ask nothing of a server.
    e2b("template init", "--name", "fresh", "--language", "python-sync")
    e2b("template migrate", "--name", "app", "--language", "python-sync")
    assert [(tmp_path / name).exists() for name in ("fresh/template.py", "template.py")] == [True, True]
    assert "Not logged in" in e2b("auth info")
    assert "Not logged in" in e2b("auth logout")
    assert "e2b auth login" in e2b("auth configure")

    assert e2b.commands("") == {"auth", "template", "sandbox"}
    assert e2b.commands("auth", "template") - set(e2b.used) == NEEDS_A_BROWSER
