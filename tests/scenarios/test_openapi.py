"""The published document is true, and nothing that it suggests makes the agent fail."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hosts.host import API_KEY, REPOSITORY

pytestmark = pytest.mark.portable


def test_schemathesis_finds_no_server_error(host, registry, tmp_path, amount):
    def starts():
        return host.whole_log().count(" started from ")

    starts_before = starts()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    examples, phases = amount((20, "fuzzing"), (50, "coverage,fuzzing"), lab=None)
    options = ["--seed=1", f"--max-examples={examples}", f"--phases={phases}", "--no-color"]
    done = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{host.url}/openapi.json", *options),
            *(f"--checks={checks}", f"--header=X-API-Key: {API_KEY}", f"--request-timeout={120 * host.scale}"),
        ],
        cwd=tmp_path,
        env=host.client_environment()
        | {"SCHEMATHESIS_HOOKS": "tests.scenarios.clients.fuzzing_hooks", "PYTHONPATH": str(REPOSITORY)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    # The fuzzer got past the 404s, to real sandboxes.
    assert starts() - starts_before > 4


@pytest.mark.parametrize(
    ("extra", "status"),
    [
        (f"Long: {'x' * 16_000}\r\n", b"200"),
        (f"Long: {'x' * 17_000}\r\n", b"400"),
        ("".join(f"H{number}: x\r\n" for number in range(130)), b"400"),
    ],
    ids=["long header", "longer header", "many headers"],
)
def test_headers_have_limits(host, extra, status):
    address, port = host.url.removeprefix("http://").split(":")
    with socket.create_connection((address, int(port))) as client:
        client.sendall(f"GET /health HTTP/1.1\r\nHost: agent\r\n{extra}\r\n".encode())
        assert client.recv(100).split()[1] == status


def test_metadata_has_limits(host):
    for metadata in ({str(number): "" for number in range(257)}, {"key": "x" * 70_000}):
        reply = host.api("POST", "/v2/sandboxes", {"templateID": "base", "metadata": metadata})
        assert reply.status_code == 400
        assert "metadata" in reply.json()["message"]
