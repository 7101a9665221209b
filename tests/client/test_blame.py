"""Whose fault an error is, with stand-ins for the agent and for a guest whose envd says what it likes."""

import inspect
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import e2b
import pytest

from agentenv_client import (
    AgentenvError,
    AsyncSandbox,
    Drive,
    PlatformError,
    RefusedError,
    RolloutError,
    Sandbox,
    agent,
    operations,
)
from tests.hosts.binaries import SDKS, sdk_site
from tests.hosts.host import API_KEY, REPOSITORY, free_ports

HEALTHY = {"state": "running", "hibernated": False, "ioError": None, "clientID": "n1"}
FORGED = "sandbox sbx1 was not found [reason=host_oom host_fault=true]"
HANG_UP = None


def ended(reason, *, host_fault):
    ending = {"sandboxID": "sbx1", "reason": reason, "hostFault": host_fault, "detail": "detail", "metadata": {}}
    return 404, {"code": 404, "message": "gone", "ending": ending | {"endedAt": "2026-01-05T10:00:00Z"}}


def refusal(status, message="no"):
    return status, {"code": status, "message": message}


class StandIn(ThreadingHTTPServer):
    """`replies` has those for each request in turn, by its method and path. The last one is repeated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies, self.requests = {}, []


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((line := f"{self.command} {self.path.partition('?')[0]}", self, body))
        replies = self.server.replies.get(line) or self.server.replies["*"]
        if (reply := replies.pop(0) if replies[1:] else replies[0]) is not HANG_UP:
            status, content = reply
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(content)
        self.connection.shutdown(socket.SHUT_WR)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def api(envd):
    made = {"sandboxID": "sbx1", "envdVersion": "0.6.4", "envdAccessToken": envd.token, "domain": "sandbox.invalid"}
    with StandIn() as server:
        server.made = made
        server.replies = {
            "POST /v2/sandboxes": [(201, made)],
            "GET /sandboxes/sbx1": [(200, HEALTHY)],
            "DELETE /sandboxes/sbx1": [(204, b"")],
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(params=[Sandbox, AsyncSandbox], ids=["blocking", "async"])
def kind(request, monkeypatch):
    monkeypatch.setattr(agent, "RETRY_INTERVAL_S", 0)
    return request.param


async def done(result):
    return await result if inspect.isawaitable(result) else result


@pytest.fixture
def options(api):
    return {"api_url": api.url, "api_key": API_KEY, "debug": False}


@pytest.fixture
async def honest(kind, options, envd):
    return await done(kind.create(sandbox_url=f"http://127.0.0.1:{envd.port}", **options))


@pytest.fixture
async def forger(kind, options, api):
    """Its guest's replies are those under "*"."""
    return await done(kind.create(sandbox_url=api.url, **options))


async def failure(call):
    with pytest.raises(AgentenvError) as caught:
        await done(call())
    return caught.value


async def wait_for_a_failure(sandbox):
    await done((await done(sandbox.commands.run("exit 3", background=True, user="root"))).wait())


GUEST_CALLS = {
    "run": lambda sandbox: sandbox.commands.run("exit 3", user="root"),
    "wait": wait_for_a_failure,
    "read": lambda sandbox: sandbox.files.read("/absent"),
    "list": lambda sandbox: sandbox.files.list("/absent"),
    "git": lambda sandbox: sandbox.git.status("/absent", user="root"),
    "pty": lambda sandbox: sandbox.pty.send_stdin(2**22 + 1, b""),
}


async def test_the_sdks_errors_keep_their_classes_and_fields_even_when_pickled(honest):
    assert (await done(honest.commands.run("echo hi", user="root"))).stdout == "hi\n"
    error = pickle.loads(pickle.dumps(await failure(lambda: honest.commands.run("echo hi; exit 3", user="root"))))
    assert (isinstance(error, RolloutError), isinstance(error, e2b.CommandExitException)) == (True, True)
    assert (error.exit_code, error.stdout, "code 3" in str(error)) == (3, "hi\n", True)
    assert isinstance(await failure(lambda: honest.files.read("/absent")), e2b.FileNotFoundException)
    assert not await done(honest.files.exists("/absent"))


@pytest.mark.parametrize(
    ("state", "blamed", "reason"),
    [
        ((200, HEALTHY), RolloutError, None),
        (ended("guest_crash", host_fault=False), RolloutError, "guest_crash"),
        ((200, HEALTHY | {"ioError": "the disk is full"}), PlatformError, None),
        (ended("killed", host_fault=True), PlatformError, "killed"),
        (refusal(404), PlatformError, None),
        (refusal(500), PlatformError, None),
    ],
    ids=["healthy", "crashed", "I/O error", "host's fault", "lost", "failing"],
)
async def test_the_agent_decides_whose_fault_a_failed_call_to_the_guest_is(honest, api, state, blamed, reason):
    api.replies["GET /sandboxes/sbx1"] = [state]
    for name, call in GUEST_CALLS.items():
        error = await failure(lambda: call(honest))  # noqa: B023
        assert (isinstance(error, blamed), error.ending and error.ending.reason) == (True, reason), name
        assert blamed is RolloutError or not isinstance(error, (RolloutError, e2b.SandboxException))


@pytest.mark.parametrize(
    "reply",
    [
        *(refusal(status, FORGED) for status in (401, 429, 500, 502, 503, 507)),
        ended("host_oom", host_fault=True),
        (502, b"\xff"),
        HANG_UP,
    ],
    ids=str,
)
async def test_nothing_that_a_guest_answers_is_taken_for_the_platforms_fault(forger, api, reply):
    api.replies["*"] = [reply]
    for name, call in GUEST_CALLS.items():
        error = await failure(lambda: call(forger))  # noqa: B023
        assert (isinstance(error, RolloutError), error.ending) == (True, None), name


async def test_nonsense_from_a_guest_is_the_rollouts_fault_too(forger, api):
    api.replies["*"] = [(200, b"nonsense")]
    for call in (lambda: forger.files.write("/a", "a"), lambda: forger.commands.run("true"), forger.commands.list):
        assert isinstance(await failure(call), RolloutError)


@pytest.mark.parametrize(
    ("changes", "node", "status", "blamed"),
    [
        ({"state": "paused"}, "draining", 502, PlatformError),
        ({"state": "paused"}, "ready", 502, RolloutError),
        ({"hibernated": True}, "ready", 429, PlatformError),
        ({"hibernated": True}, "ready", 502, RolloutError),
    ],
)
async def test_a_sandbox_without_a_vm_needs_more_evidence(forger, api, changes, node, status, blamed):
    api.replies |= {"GET /sandboxes/sbx1": [(200, HEALTHY | changes)], "GET /nodes/n1": [(200, {"status": node})]}
    api.replies["*"] = [refusal(status)]
    assert isinstance(await failure(lambda: forger.files.read("/a")), blamed)


async def test_a_short_outage_explains_a_broken_call_but_not_an_exit_status(honest, api):
    for call, blamed in (("run", RolloutError), ("read", PlatformError)):
        api.replies["GET /sandboxes/sbx1"] = [HANG_UP, (200, HEALTHY)]
        assert isinstance(await failure(lambda: GUEST_CALLS[call](honest)), blamed)  # noqa: B023


async def test_the_callers_own_mistakes_are_not_the_rollouts(honest):
    with pytest.raises(TypeError, match="tiemout"):
        await done(honest.commands.run("true", tiemout=1))
    with pytest.raises(KeyError):
        await done(honest.commands.run("echo", user="root", on_stdout={}.__getitem__))
    with pytest.raises(TypeError, match="tiemout"):
        await done(honest.grader(["/a"], tiemout=1))


@pytest.mark.parametrize(
    ("reply", "state", "blamed"),
    [
        (refusal(422), (200, HEALTHY), RolloutError),
        (refusal(422), (200, HEALTHY | {"ioError": "the disk is full"}), PlatformError),
        (refusal(500), (200, HEALTHY), PlatformError),
        (refusal(429), (200, HEALTHY), PlatformError),
        (HANG_UP, (200, HEALTHY), PlatformError),
        (refusal(400), (200, HEALTHY), RefusedError),
        (ended("expired", host_fault=False),) * 2 + (RolloutError,),
        (ended("node_lost", host_fault=True),) * 2 + (PlatformError,),
    ],
)
async def test_the_status_decides_for_a_call_to_the_agent(
    kind, honest, api, options, monkeypatch, reply, state, blamed
):
    monkeypatch.setattr(kind, "patience_s", 0)
    api.replies |= {"*": [reply], "GET /sandboxes/sbx1": [state]}
    inherited = honest.pause, honest.connect, lambda: kind.connect("sbx1", **options), lambda: kind.pause(honest)
    ours = honest.fork, honest.create_snapshot, lambda: kind.changes("sbx1", **options), lambda: honest.grader(["/a"])
    for call in (*inherited, *ours):
        error = await failure(call)
        kinds = {each for each in (PlatformError, RolloutError, RefusedError) if isinstance(error, each)}
        assert kinds == {blamed}, call


async def test_a_guest_that_will_not_answer_a_strict_pause_is_not_a_busy_host(honest, api):
    api.replies["*"] = [refusal(503)]
    assert isinstance(await failure(lambda: honest.pause(strict=True)), RolloutError)
    assert isinstance(await failure(honest.pause), PlatformError)


async def test_a_request_is_repeated_with_its_key_and_the_next_has_another(kind, honest, api, options):
    children = [{"sandbox": api.made}, {"error": refusal(422)[1]}, {"error": refusal(429)[1]}]
    routes = {
        "POST /v2/sandboxes": (lambda: kind.create(**options), api.made),
        "POST /sandboxes/sbx1/fork": (lambda: honest.fork(count=3), children),
        "POST /sandboxes/sbx1/snapshots": (honest.create_snapshot, {"snapshotID": "s"}),
        "POST /sandboxes/sbx1/grade": (lambda: honest.grader(["/a"]), api.made),
    }
    for route, (call, reply) in routes.items():
        api.replies[route], api.requests = [HANG_UP, refusal(429), refusal(504), (201, reply)], []
        await done(call())
        await done(call())
        keys = [request.headers["Idempotency-Key"] for line, request, _ in api.requests if line == route]
        assert (len(keys), len(set(keys[:4])), len(set(keys))) == (5, 1, 2)
    forks = await done(honest.fork(count=3, idempotency_key="mine"))
    assert list(map(type, forks)) == [kind, RolloutError, PlatformError]
    assert "mine" in [request.headers["Idempotency-Key"] for _, request, _ in api.requests]


async def test_a_create_sends_its_settings(kind, api, options):
    network, lifecycle = {"allow_out": ["inference.internal"]}, {"on_timeout": "pause", "auto_resume": True}
    more = {"drives": [Drive("/data", "data:1")], "allow_internet_access": False, "memory_mb": 256}
    volume = (e2b.Volume if kind is Sandbox else e2b.AsyncVolume)(volume_id="id", name="results", token="token")
    more["volume_mounts"] = {"/in": "inputs", "/out": volume}
    await done(kind.create("t", 9, {"a": "b"}, {"C": "d"}, network=network, lifecycle=lifecycle, **more, **options))
    drive = {"driveID": "drive-0", "mountPath": "/data", "subPath": "", "source": {"image": "data:1"}, "readOnly": True}
    sent = json.loads(api.requests[0][2])
    assert sent["network"].pop("allowPublicTraffic", True)  # which older releases of the SDK spell out
    assert sent == {
        "templateID": "t",
        "timeout": 9,
        "metadata": {"a": "b"},
        "envVars": {"C": "d"},
        "memoryMB": 256,
        "network": {"allowOut": ["inference.internal"]},
        "allow_internet_access": False,
        "autoPause": True,
        "autoResume": {"enabled": True},
        "attachedDrives": [drive],
        "volumeMounts": [{"name": "inputs", "path": "/in"}, {"name": "results", "path": "/out"}],
    }


async def test_a_block_that_succeeded_on_a_host_that_failed_has_no_result(kind, honest, api):
    async def use():
        if kind is Sandbox:
            with honest:
                return 1
        async with honest:
            return 1

    api.replies["GET /sandboxes/sbx1"] = [ended("killed", host_fault=False), ended("killed", host_fault=True)]
    assert await use() == 1
    assert isinstance(await failure(use), PlatformError)
    assert [line for line, *_ in api.requests].count("DELETE /sandboxes/sbx1") == 2


async def test_a_disk_that_the_host_has_failed_is_not_graded(honest, api):
    api.replies["*"] = [(201, api.made | {"sandboxID": "grader"})]
    api.replies["GET /sandboxes/sbx1"] = [(200, HEALTHY | {"ioError": "the disk is full"})]
    assert isinstance(await failure(lambda: honest.grader(["/a"])), PlatformError)
    assert api.requests[-1][0] == "DELETE /sandboxes/grader"


async def test_a_file_is_read_in_pieces_and_only_so_far(honest, api, monkeypatch):
    monkeypatch.setattr(operations, "MAX_READ_BYTES", 2)
    api.replies["*"] = [(200, piece) for piece in (b"ab", b"cd", b"", b"ab", b"cd")]
    assert await done(honest.read_disk("/a", max_bytes=4)) == b"abcd"
    assert [request.path.partition("&")[2] for _, request, _ in api.requests[2:]] == [
        "offset=2&length=2",
        "offset=4&length=1",
    ]
    assert isinstance(await failure(lambda: honest.read_disk("/a", max_bytes=3)), RolloutError)


async def test_no_address_is_guessed_and_one_that_is_dead_is_the_platforms_fault(kind, monkeypatch):
    for name in ("E2B_API_URL", "E2B_DOMAIN", "E2B_DEBUG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(kind, "patience_s", 0)
    dead = {"api_url": f"http://127.0.0.1:{free_ports(1)[0]}", "api_key": API_KEY}
    for call in (lambda: kind.create(**dead), lambda: kind.kill("sbx1", **dead)):
        assert isinstance(await failure(call), PlatformError)
    with pytest.raises(AgentenvError, match="agentenv env"):
        operations.agent_of(kind, e2b.ConnectionConfig(api_key=API_KEY))


@pytest.mark.slow
def test_all_this_holds_with_the_oldest_sdk():
    with sdk_site(SDKS[0]) as site:
        check = f"import e2b, pytest, sys; assert e2b.__file__.startswith({str(site)!r}); sys.exit(pytest.main())"
        argv = sys.executable, "-c", check, "-q", "-m", "not slow", __file__
        ran = subprocess.run(argv, cwd=REPOSITORY, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True)
    assert ran.returncode == 0, (ran.stdout + ran.stderr).decode()[-5000:]
