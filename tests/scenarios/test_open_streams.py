"""A stopped VM closes no connection, so the proxy has to."""

from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest
from e2b import SandboxNotRunningException

from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.keeper import guest_request
from tests.scenarios.websocket import close_code, websocket

DEADLINE_S = 2 * TIMEOUT_SCALE


@pytest.mark.parametrize(
    ("method", "path", "reason"),
    [
        ("POST", "/pause", "it is paused"),
        pytest.param("POST", "/rollback", "it was rolled back", marks=pytest.mark.full_in_lab),
        pytest.param("DELETE", "", "was killed or reached its end of life", marks=pytest.mark.full_in_lab),
    ],
)
def test_streams_end_promptly_with_the_error_that_the_sdk_expects(host, sandbox, keeper, method, path, reason):
    command = sandbox.commands.run("sleep 86400", background=True, timeout=0)
    with (
        ThreadPoolExecutor() as pool,
        httpx.stream("GET", f"{host.url}/stream", **guest_request(host, keeper.sandbox_id)) as plain,
        websocket(host, keeper.sandbox_id) as upgraded,
    ):
        waiting, reading = pool.submit(command.wait), pool.submit(plain.read)
        listening = pool.submit(upgraded.recv)
        assert host.api(method, f"/sandboxes/{sandbox.sandbox_id}{path}", {"snapshotID": "base"}).status_code == 204
        assert not wait([waiting, reading, listening], DEADLINE_S).not_done
        with pytest.raises(SandboxNotRunningException, match=reason):
            waiting.result()
        with pytest.raises(httpx.TransportError):
            reading.result()
        assert close_code(upgraded) is None


@pytest.mark.portable
def test_a_snapshot_and_a_fork_leave_the_sources_streams_open(sandbox):
    command = sandbox.commands.run("read line; echo got $line", background=True, stdin=True)
    sandbox.create_snapshot()
    sandbox.fork()
    command.send_stdin("it\n")
    assert command.wait().stdout == "got it\n"
