import json
import os
import shutil
import signal

import httpx
import pytest
from e2b import AuthenticationException

CONTROL = {"X-Agentenv-Control": "1"}


@pytest.mark.parametrize("token", ["", "secret-token"])
def test_only_health_is_served_before_the_first_init(fresh_envd, token):
    headers = {"X-Access-Token": token}
    assert fresh_envd.http.get("/health", headers=headers).status_code == 204
    for path in ("/files", "/process.Process/List", "/process.Process/Start", "/unknown"):
        assert fresh_envd.http.post(path, headers=headers).status_code == 401


@pytest.mark.parametrize("token", ["secret", "secret-token2"])
def test_a_wrong_token_is_an_authentication_error(envd, token):
    stranger = envd.sdk(token)
    assert stranger.is_running()
    for call in (stranger.commands.list, lambda: stranger.commands.run("true")):
        with pytest.raises(AuthenticationException):
            call()
    with pytest.raises(AuthenticationException):
        stranger.files.read("/etc/passwd")


@pytest.mark.parametrize("route", ["POST /init", "POST /sync", "GET /metrics", "POST /loopback"])
def test_control_calls_need_both_the_header_and_the_hosts_address(envd, sandbox, route):
    body = envd.init_body(accessToken="stolen")
    assert envd.http.request(*route.split(), json=body).status_code == 403
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with httpx.Client(base_url=envd.http.base_url, transport=transport, trust_env=False) as neighbour:
        assert neighbour.request(*route.split(), json=body, headers=CONTROL).status_code == 403
    assert sandbox.commands.run("true").exit_code == 0


def test_the_host_may_sync(envd):
    assert envd.http.post("/sync", headers=CONTROL).status_code == 204


def test_metrics_describe_the_machine(envd, sandbox):
    envd.http.get("/metrics", headers=CONTROL)
    sandbox.commands.run("timeout 0.1 sh -c 'while :; do :; done'; true")
    metrics = envd.http.get("/metrics", headers=CONTROL).json()
    assert metrics["cpuCount"] == os.cpu_count()
    assert 0 < metrics["cpuUsedPct"] <= 100
    assert metrics["memTotal"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < metrics["memUsed"] < metrics["memTotal"]
    assert 0 < metrics["memCache"] < metrics["memTotal"]
    assert 0 < metrics["diskUsed"] <= metrics["diskTotal"] == shutil.disk_usage("/").total


def test_init_replaces_the_token_environment_and_defaults(fresh_envd):
    fresh_envd.init(envVars={"OLD": "old"})
    fresh_envd.init(
        sandboxId="fork",
        accessToken="new",
        envVars={"NEW": "new"},
        defaultUser="daemon",
        defaultWorkdir="/usr",
    )
    result = fresh_envd.sdk("new").commands.run("echo $E2B_SANDBOX_ID $OLD $NEW $(id -un) $PWD")
    assert result.stdout == "fork new daemon /usr\n"
    with pytest.raises(AuthenticationException):
        fresh_envd.sdk().commands.list()


def test_init_asks_for_its_body_and_resets_only_the_other_connections(fresh_envd):
    health = b"GET /health HTTP/1.1\r\n\r\n"
    with fresh_envd.dial() as stale, fresh_envd.dial() as host:
        stale.sendall(health)
        assert stale.recv(4096).startswith(b"HTTP/1.1 204")
        host.sendall(
            b"POST /init HTTP/1.1\r\nX-Agentenv-Control: 1\r\nExpect: 100-continue\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
        )
        assert host.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        body = json.dumps(fresh_envd.init_body()).encode()
        host.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
        assert host.recv(4096).startswith(b"HTTP/1.1 204")
        with pytest.raises(ConnectionResetError):
            stale.recv(4096)
        host.sendall(health)
        assert host.recv(4096).startswith(b"HTTP/1.1 204")


@pytest.mark.parametrize(
    "changes",
    [
        {"accessToken": ""},
        {"sandboxId": "two\nlines"},
        {"entropy": ""},
        {"entropy": "not base64!"},
        {"timeNs": "now"},
        {"envVars": {"A": 1}},
    ],
    ids=str,
)
def test_a_malformed_init_changes_nothing(envd, sandbox, changes):
    assert envd.init(**{"accessToken": "other"} | changes).status_code == 400
    assert sandbox.commands.run("echo $FROM_SANDBOX").stdout == "sandbox\n"


def test_envd_catches_no_signal_that_could_end_pid_1(envd):
    mask = int(envd.status("SigCgt"), 16)
    assert {number for number in signal.valid_signals() if mask >> (number - 1) & 1} == {signal.SIGCHLD}
