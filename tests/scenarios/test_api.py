"""The control API: what it reports, and how it refuses."""

import socket
from datetime import timedelta

import pytest
from e2b import AuthenticationException, Sandbox, SandboxException, SandboxQuery, SandboxState

from tests.hosts.census import running_vms
from tests.hosts.host import API_KEY

pytestmark = pytest.mark.portable


def _ids(host, limit=None, order=None, **query):
    pages = Sandbox.list(SandboxQuery(**query), limit=limit, order=order, **host.sdk_options())
    found = []
    while pages.has_next:
        found.append([info.sandbox_id for info in pages.next_items()])
    return found


def test_get_reports_what_create_was_given(host):
    sandbox = host.create(metadata={"task": "42"}, timeout=100)
    info = sandbox.get_info()
    assert (info.sandbox_id, info.template_id, info.metadata) == (sandbox.sandbox_id, "base", {"task": "42"})
    assert info.state == SandboxState.RUNNING
    assert timedelta(seconds=100) <= info.end_at - info.started_at < timedelta(seconds=100 + 30 * host.scale)

    sandbox.connect(timeout=5)
    assert sandbox.get_info().end_at == info.end_at
    sandbox.connect(timeout=1000)
    assert sandbox.get_info().end_at - info.end_at >= timedelta(seconds=900)


def test_list_filters_orders_and_pages(host):
    odd = {"a b&c=d/é%20": "x=1&y%2F+'\"$.z"}
    first, second, third = (host.create(metadata=m) for m in (odd, {"k": "v"}, odd | {"k": "v"}))
    second.pause()
    a, b, c = (sandbox.sandbox_id for sandbox in (first, second, third))

    assert _ids(host, limit=2) == [[c, b], [a]]
    assert _ids(host, limit=1, order="asc") == [[a], [b], [c]]
    assert _ids(host, metadata=odd) == [[c, a]]
    assert _ids(host, metadata=odd | {"k": "v"}) == [[c]]
    assert _ids(host, state=[SandboxState.PAUSED]) == [[b]]
    assert _ids(host, state=[SandboxState.RUNNING], metadata={"k": "v"}) == [[c]]
    assert _ids(host, started_after=second.get_info().started_at - timedelta(milliseconds=1)) == [[c, b]]
    assert _ids(host, template="base:default") == [[c, b, a]]
    assert _ids(host, template="other") == [[]]


def test_a_wrong_key_is_refused(host):
    with pytest.raises(AuthenticationException, match="X-API-Key header is wrong"):
        Sandbox.create("base", **host.sdk_options() | {"api_key": "e2b_" + "0" * 40})
    for path in ("/v2/sandboxes", "/snapshots", "/no/such/route"):
        assert host.api("GET", path, headers={}).json() == {"code": 401, "message": "the X-API-Key header is missing"}
    assert host.api("GET", "/health", headers={}).status_code == 200
    assert running_vms(host) == 0


def test_an_unknown_template_is_named_in_the_error(host):
    with pytest.raises(SandboxException, match="404: template 'nope' not found"):
        host.create("nope")
    assert running_vms(host) == 0


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"\xff\xfe", 400, "Invalid JSON"),
        (b"[]", 400, "should be an object"),
        (b"{}", 400, "templateID: Field required"),
        (b'{"templateID": 3}', 400, "templateID: Input should be a valid string"),
        (b'{"templateID": "base", "timeout": -1}', 400, "timeout: Input should be greater"),
        (b'{"templateID": "base", "timeout": "soon"}', 400, "timeout: Input should be a valid integer"),
        (b'{"templateID": "base", "metadata": {"a": 1}}', 400, "metadata.a"),
        (b'{"templateID": "base", "envVars": {"A=B": "c"}}', 400, "cannot be an environment variable"),
        (b'{"templateID": "base", "memoryMB": 99999998}', 400, "at most 65536 MiB"),
        (b'{"templateID": "base", "network": {"egressProxy": {"address": "x"}}}', 400, "address must be HOST:PORT"),
        (b'{"templateID": "base", "network": {"maskRequestHost": "a\\r\\nB: c"}}', 400, "maskRequestHost"),
        (b'{"templateID": "base", "iam": {"a": 1}}', 400, "iam is not supported"),
        (b'{"templateID": "base", "volumeMounts": [{"name": "v"}]}', 400, "volumeMounts.0.path"),
        (b" " * (2 << 20), 413, "Too Large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_create_gets_an_error_that_the_sdk_can_read(host, body, status, words):
    reply = host.api("POST", "/v2/sandboxes", content=body)
    assert reply.status_code == reply.json()["code"] == status
    assert words in reply.json()["message"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/sandboxes?limit=0", 400),
        ("GET", "/v2/sandboxes?nextToken=junk", 400),
        ("GET", "/v2/sandboxes?state=asleep", 400),
        ("GET", "/sandboxes/absent", 404),
        ("POST", "/sandboxes/absent/pause", 404),
        ("GET", "/no/such/route", 404),
        ("PUT", "/v2/sandboxes", 405),
    ],
)
def test_other_bad_requests_do_too(host, method, path, status):
    reply = host.api(method, path)
    assert reply.status_code == reply.json()["code"] == status


def test_a_create_finishes_when_its_client_leaves(host):
    address, port = host.url.removeprefix("http://").split(":")
    body = '{"templateID": "base"}'
    with socket.create_connection((address, int(port))) as client:
        head = f"POST /sandboxes HTTP/1.1\r\nHost: agent\r\nX-API-Key: {API_KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        host.wait(lambda: running_vms(host))
    (listed,) = host.wait(lambda: host.api("GET", "/v2/sandboxes").json())
    assert Sandbox.connect(listed["sandboxID"], **host.sdk_options()).is_running()
