"""The README's first command, and its snippet."""

import os
import re
import signal
import subprocess

import pytest

from agentenv_host.plugin.runtime import runtime_of
from tests.hosts.host import CACHE, REPOSITORY, eventually


@pytest.mark.portable
def test_quickstart_runs_a_command_and_prints_what_a_client_needs(host, tmp_path):
    """Also shows that a second home, with its own agent, does not disturb the first."""
    inside = ["nsenter", f"--net={host.namespace}"]  # an agent changes the firewall of the namespace that it runs in
    port = 7481
    config = tmp_path / "config.toml"
    config.write_text(f'[agent]\nhome = "{tmp_path}/home"\ncache = "{CACHE}/guest"\nlisten = "127.0.0.1:{port}"\n')
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AGENTENV", "E2B"))}

    def quickstart():
        script = [*inside, REPOSITORY / "scripts/quickstart"]
        done = subprocess.run(
            script, env=environment | {"AGENTENV_CONFIG": str(config)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    bystander, first = host.create(), quickstart()
    try:
        assert re.search(r"Hello from sandbox \w{20}, on Linux 6", first)
        exports = "\n".join(re.findall(r"(?m)^export .*", first))
        assert f"export E2B_API_URL=http://127.0.0.1:{port}" in exports
        (snippet,) = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "README.md").read_text())
        client = f"{snippet}with Sandbox.create() as s: print(s.commands.run('echo hi').stdout)"
        shell = [*inside, "bash", "-ec", f'{exports}\n"$0" -c "$1"', REPOSITORY / ".venv/bin/python", client]
        assert subprocess.run(shell, env=environment, capture_output=True, text=True).stdout.strip() == "hi"

        second = quickstart()
        assert "Hello from sandbox" in second
        assert "running as process" not in second
        assert bystander.is_running()
    finally:
        os.kill(int(re.search(r"running as process (\d+)", first)[1]), signal.SIGTERM)
        eventually(lambda: not runtime_of(tmp_path / "home").exists(), 30 * host.scale)
