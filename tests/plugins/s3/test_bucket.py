"""What the bucket's client sends. The server is a mock on loopback; tests/cluster has a real one."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import pytest

from agentenv_host.cluster.layout import layer_key
from agentenv_host.plugin.errors import InvalidError, UnavailableError
from agentenv_plugins.s3 import bucket
from agentenv_plugins.s3.bucket import BucketStore
from agentenv_plugins.s3.settings import S3Settings
from tests.hosts.host import TIMEOUT_SCALE
from tests.images.certificates import Authority
from tests.images.registry_proxy import Server

KEYS = {"access_key_id": "tests", "secret_access_key": "the tests' secret"}
DIGEST = f"sha256:{'0' * 64}"
MIB = 1 << 20


class MockS3(Server):
    """Every object is zeros."""

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        super().__init__([listener])
        self.port = listener.getsockname()[1]
        self.tls = None
        self.requests = []
        """The method, the target and the body's length."""
        self.before_reply = self.before_byte = lambda method: None

    def _handle(self, connection):
        _Request(self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, ("", 0), self)


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _answer(self):
        content = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append((self.command, self.path, len(content)))
        self.server.before_reply(self.command)
        body = b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>" if self.command == "POST" else b""
        self.send_response_only(206 if self.headers["Range"] else 200)
        if self.headers["Range"]:
            body = bytes(size := int(self.headers["Range"].removeprefix("bytes=0-")) + 1)
            self.send_header("Content-Range", f"bytes 0-{size - 1}/{size}")
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        for byte in body:
            self.server.before_byte(self.command)
            self.wfile.write(bytes([byte]))

    def log_message(self, *_):
        pass

    do_GET = do_PUT = do_POST = do_DELETE = _answer


@pytest.fixture(autouse=True)
def _without_this_machines_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    bucket._client.cache_clear()


@pytest.fixture
def server():
    with MockS3() as server:
        yield server


@pytest.fixture
def open_store(server, tmp_path):
    async def open_store(**settings):
        usual = {"bucket": "snapshots", "endpoint": f"http://127.0.0.1:{server.port}", "guest_patience_s": 0, **KEYS}
        await (store := BucketStore(S3Settings(**usual | settings), tmp_path / "s3.json", TIMEOUT_SCALE)).start()
        return store

    return open_store


def read_as_the_block_server(store, length=3):
    return store.blob("layers/a", DIGEST, length).address.open().read(0, length)


async def test_a_key_is_deleted_without_the_bulk_call(server, open_store):
    (await open_store()).delete("pins/a")
    assert server.requests == [("DELETE", "/snapshots/agentenv/pins/a", 0)]


async def test_a_virtual_host_is_reached_through_the_outbound_proxy(server, open_store, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{server.port}")
    store = await open_store(endpoint=f"http://localhost:{server.port}", virtual_hosted=True)
    assert read_as_the_block_server(store) == bytes(3)
    assert server.requests == [("GET", f"http://snapshots.localhost:{server.port}/agentenv/layers/a", 0)]


async def test_a_host_without_ca_certificates_is_told_so(open_store, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with pytest.raises(UnavailableError, match="install ca-certificates"):
        (await open_store()).delete("pins/a")


async def test_a_private_authority_is_trusted_once_it_is_named(server, open_store, tmp_path, monkeypatch):
    authority, endpoint = Authority(tmp_path / "authority"), f"https://127.0.0.1:{server.port}"
    server.tls = authority.server_context("s3.invalid", "127.0.0.1")
    with pytest.raises(UnavailableError):
        read_as_the_block_server(await open_store(endpoint=endpoint))
    assert read_as_the_block_server(await open_store(endpoint=endpoint, authority=authority.certificate)) == bytes(3)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate))
    assert read_as_the_block_server(await open_store(endpoint=endpoint, prefix="other")) == bytes(3)
    for wrong in ("absent", "s3.json"):
        with pytest.raises(InvalidError, match=r"cannot load s3\.authority"):
            await open_store(authority=tmp_path / wrong)


async def test_a_slow_transfer_may_outlast_the_timeout_but_a_silent_store_may_not(server, open_store):
    store = await open_store(timeout_s=2)
    server.before_byte = lambda _: time.sleep(0.1 * TIMEOUT_SCALE)
    server.before_reply = lambda method: time.sleep({"GET": 0, "PUT": 2.5, "DELETE": 60}[method] * TIMEOUT_SCALE)
    with ThreadPoolExecutor(2) as threads:
        put, silent = threads.submit(store.put, "layers/b", [bytes(2 * MIB)]), threads.submit(store.delete, "pins/a")
        assert read_as_the_block_server(store, 25) == bytes(25)
    put.result()
    assert isinstance(silent.exception(), UnavailableError)


async def test_a_layer_of_a_whole_disk_fits_in_ten_thousand_equal_parts(server, open_store):
    for size in (1, 160_000 * MIB, 160_000 * MIB + 1, (1 << 40) + (1 << 34)):
        part_bytes = bucket.part_bytes_of(layer_key(DIGEST, size))
        assert 0 <= part_bytes - size / 10_000 < 16 * MIB
    (await open_store()).put(layer_key(DIGEST, 200 << 30), [bytes(MIB)] * 33)
    assert sorted(length for method, _, length in server.requests if method == "PUT") == [MIB, 32 * MIB]


def test_amazons_region_comes_from_the_environment_unless_it_is_set(monkeypatch):
    assert S3Settings(bucket="a").region == "us-east-1"
    for name, region in (("AWS_DEFAULT_REGION", "eu-west-1"), ("AWS_REGION", "eu-north-1")):
        monkeypatch.setenv(name, region)
        assert S3Settings(bucket="a").region == region
    assert S3Settings(bucket="a", region="us-east-1").region == "us-east-1"
    assert S3Settings(bucket="a", endpoint="http://127.0.0.1:9").region == "us-east-1"
    assert S3Settings().bucket is None
