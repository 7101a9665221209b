"""A real envd on loopback. It runs commands as `nobody`, so these tests need root."""

import base64
import os
import pwd
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from e2b import AsyncSandbox, Sandbox
from e2b.connection_config import ConnectionConfig
from packaging.version import Version

from agentenv_host.plugin.envd import VERSION
from tests.hosts.host import TIMEOUT_SCALE

GUEST = Path(__file__).parents[2] / "guest"
PATIENCE_S = 20 * TIMEOUT_SCALE


class Envd:
    token = "secret-token"

    def __init__(self, pid: int, port: int, http: httpx.Client) -> None:
        self.pid = pid
        self.port = port
        self.http = http

    def init_body(self, **changes: object) -> dict[str, object]:
        return {
            "sandboxId": "sbx1",
            "accessToken": self.token,
            "envVars": {},
            "defaultUser": "nobody",
            "defaultWorkdir": None,
            "entropy": base64.b64encode(os.urandom(32)).decode(),
            "timeNs": time.time_ns(),
        } | changes

    def init(self, **changes: object) -> httpx.Response:
        return self.http.post("/init", json=self.init_body(**changes), headers={"X-Agentenv-Control": "1"})

    def sdk(self, token: str = token) -> Sandbox:
        return Sandbox(**self.sdk_options(token))

    def async_sdk(self) -> AsyncSandbox:
        return AsyncSandbox(**self.sdk_options())

    def sdk_options(self, token: str = token, url: str | None = None) -> dict[str, object]:
        url = url or f"http://127.0.0.1:{self.port}"
        config = ConnectionConfig(
            api_url=url, sandbox_url=url, debug=False, extra_sandbox_headers={"X-Access-Token": token}
        )
        return {
            "sandbox_id": "sbx1",
            "sandbox_domain": "sandbox.invalid",
            "envd_version": Version(VERSION),
            "envd_access_token": token,
            "traffic_access_token": None,
            "connection_config": config,
        }

    def descriptors(self) -> list[str]:
        targets = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                targets.append(os.readlink(link))
        return targets

    def dial(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_S)

    def status(self, field: str) -> str:
        return re.findall(rf"^{field}:\s*(\w+)", Path(f"/proc/{self.pid}/status").read_text(), re.M)[0]


def _soil_signals() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


@contextmanager
def _running_envd() -> Iterator[Envd]:
    """Started with a variable, a descriptor and signal settings that must not reach its commands."""
    with ExitStack() as undo:
        stray = undo.enter_context(open(os.devnull))
        process = undo.enter_context(
            subprocess.Popen(
                [sys.executable, "-S", "-m", "envd", "--listen=127.0.0.1:0", "--host-address=127.0.0.1"],
                env={"PYTHONPATH": str(GUEST)},
                stderr=subprocess.PIPE,
                text=True,
                pass_fds=[stray.fileno()],
                preexec_fn=_soil_signals,  # noqa: PLW1509
            )
        )
        undo.callback(process.kill)
        assert process.stderr is not None
        assert "not PID 1" in process.stderr.readline()
        port = int(process.stderr.readline().rpartition(":")[2])
        headers = {"X-Access-Token": Envd.token, "Connection": "close"}
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=PATIENCE_S)
        yield Envd(process.pid, port, undo.enter_context(client))
        assert process.poll() is None, "envd has died"
        process.kill()
        assert process.stderr.read() == "", "envd logged a failure"


@pytest.fixture
def fresh_envd() -> Iterator[Envd]:
    """An envd of the test's own, before its first /init."""
    with _running_envd() as envd:
        yield envd


@pytest.fixture(scope="module")
def envd() -> Iterator[Envd]:
    with _running_envd() as envd:
        envd.init(envVars={"FROM_SANDBOX": "sandbox", "SHADOWED": "sandbox"}).raise_for_status()
        yield envd


@pytest.fixture(scope="module")
def sandbox(envd: Envd) -> Sandbox:
    return envd.sdk()


@pytest.fixture
def nobody() -> pwd.struct_passwd:
    return pwd.getpwnam("nobody")


@pytest.fixture
def folder(nobody: pwd.struct_passwd) -> Iterator[Path]:
    """Unlike `tmp_path`, this is within reach of `nobody`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
        yield Path(path)


@pytest.fixture
def eventually() -> Callable[[Callable[[], object]], None]:
    def wait_for(condition: Callable[[], object]) -> None:
        give_up = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < give_up, "the condition never came true"
            time.sleep(0.01)

    return wait_for
