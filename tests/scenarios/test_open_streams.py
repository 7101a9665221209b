"""Streams stay open, however many, until their VM stops. That closes no connection, so the proxy has to."""

import re
import resource
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest
from e2b import SandboxNotRunningException

from tests.hosts.keeper import guest_request
from tests.hosts.proxy_workers import start_all_workers
from tests.scenarios.shell import run
from tests.scenarios.websocket import close_code, websocket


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
        assert not wait([waiting, reading, listening], 2 * host.scale).not_done
        with pytest.raises(SandboxNotRunningException, match=reason):
            waiting.result()
        with pytest.raises(httpx.TransportError):
            reading.result()
        assert close_code(upgraded) is None


@pytest.mark.portable
def test_a_snapshot_and_a_fork_leave_the_sources_streams_open(sandbox):
    command = sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    sandbox.create_snapshot()
    sandbox.fork()
    command.send_stdin("it\n")
    assert command.wait().stdout == "got it\n"


@pytest.mark.portable
def test_many_streams_at_once_each_get_their_events_and_their_end(host, sandbox, keeper, amount, record_property):
    count, options = amount(100, 2000, lab=None), guest_request(host, sandbox.sandbox_id)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def open_stream():
        connection = HTTPConnection(host.url.removeprefix("http://"), timeout=options["timeout"])
        undo.enter_context(closing(connection)).request("GET", "/stream", headers=options["headers"])
        return connection, connection.getresponse()

    statuses = [Path(f"/proc/{pid}/status") for pid in (host.agent_pid(), *start_all_workers(host, sandbox))]

    def proxys_kib():
        return sum(int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1]) for status in statuses)

    with ExitStack() as undo:
        before_kib = proxys_kib()
        streams = [open_stream() for _ in range(count)]
        for text in ("one", "two"):
            assert keeper.ask(f"announce/{text}") == count
            assert {reply.read1() for _, reply in streams} == {f"data: {text}\n\n".encode()}
        record_property(f"MiB added to the proxy by {count} streams", (proxys_kib() - before_kib) >> 10)

        for connection, _ in streams[::2]:
            connection.close()
        host.wait(lambda: int(run(sandbox, "ss -Ht state established 'sport = 8000' | wc -l")) == count // 2)
        sandbox.kill()
        for _, reply in streams[1::2]:
            with pytest.raises(ConnectionResetError):
                reply.read1()
