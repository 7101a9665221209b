"""The real server, with real kernels and a real envd, on loopback."""

import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
from e2b_code_interpreter import Sandbox

from tests.envd.conftest import GUEST, PATIENCE_S, envd  # noqa: F401
from tests.hosts.host import eventually, free_ports


@pytest.fixture(scope="module")
def server(envd, tmp_path_factory):  # noqa: F811
    home, (port,) = tmp_path_factory.mktemp("home"), free_ports(1)
    environment = {"PYTHONPATH": str(GUEST), "HOME": str(home), "PATH": "/usr/bin:/bin"}
    subprocess.run([sys.executable, "-m", "bash_kernel.install", "--user"], env=environment, check=True)
    options = ["--address=127.0.0.1", f"--port={port}", f"--envd=http://127.0.0.1:{envd.port}", f"--cwd={home}"]
    http = httpx.Client(base_url=(url := f"http://127.0.0.1:{port}"), trust_env=False, timeout=PATIENCE_S)

    def is_up():
        assert process.poll() is None
        try:
            return http.get("/health").is_success
        except httpx.ConnectError:
            return False

    with http, subprocess.Popen([sys.executable, "-m", "code_interpreter", *options], env=environment) as process:
        try:
            eventually(is_up, 6 * PATIENCE_S)
            yield SimpleNamespace(url=url, http=http, home=home)
        finally:
            process.terminate()


@pytest.fixture
def interpreter(envd, server):  # noqa: F811
    return Sandbox(**envd.sdk_options(url=server.url))
