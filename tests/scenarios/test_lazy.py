"""One host pulls, runs, snapshots and pushes an image. The host under test starts it without downloading it."""

import hashlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from e2b import CommandExitException

from tests.hosts.files import files_below
from tests.hosts.local import local_host
from tests.images import stock
from tests.scenarios.shell import run

pytestmark = pytest.mark.full_in_lab

SUITE = """
import decimal, json, sqlite3, pytest

@pytest.mark.parametrize("value", [1, "é", [None]])
def test_json(value):
    assert json.loads(json.dumps(value)) == value

def test_sqlite():
    assert sqlite3.connect(":memory:").execute("SELECT 6 * 7").fetchone() == (42,)

def test_decimal():
    assert decimal.Decimal("0.1") * 3 == decimal.Decimal("0.3")
"""
FILES = {f"/data/{name}": random.Random(name).randbytes(12 << 20) for name in "abc"}


@pytest.fixture(scope="module")
def pushed(request, bare_registry, tmp_path_factory):
    full = request.config.getoption("full")
    image, content_bytes, file_count = stock.large(1 << 30 if full else 0)
    assert not full or (content_bytes >= 1 << 30 and file_count >= 20_000), "this machine has too few files"
    image = image.plus(Env=[f"PYTHONPATH={stock.PACKAGES}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"], WorkingDir="/work")
    with local_host(tmp_path_factory.mktemp("maker"), small_disk=False) as maker, bare_registry.serving(maker) as door:
        sandbox = maker.create(door.publish("large:tars", image))
        for path, content in (FILES | {"/work/test_suite.py": SUITE}).items():
            sandbox.files.write(path, content)
        assert "5 passed" in run(sandbox, "python3 -m pytest")
        maker.agentenv("template", "push", sandbox.create_snapshot().snapshot_id, f"{maker.registry}/large:lazy")
    stored_bytes = sum(layer["size"] for layer in bare_registry.manifest("large:lazy")["layers"])
    return SimpleNamespace(full=full, stored_bytes=stored_bytes, content_bytes=content_bytes, file_count=file_count)


@pytest.fixture
def name(host, pushed):
    return f"{host.registry}/large:lazy"


def reads_right(sandbox, path):
    return run(sandbox, f"md5sum {path}").split()[0] == hashlib.md5(FILES[path]).hexdigest()


def test_a_cold_boot_and_a_test_suite_fetch_little_of_the_image(host, registry, pushed, name, record_property):
    assert host.run("find", host.home / "chunks", "-mindepth", "2") == ""
    assert "5 passed" in run(host.create(name), "python3 -m pytest")
    share = registry.sent_bytes / pushed.stored_bytes
    record_property(
        "fetched",
        f"{registry.sent_bytes >> 20} MiB, {share:.1%} of the {pushed.stored_bytes >> 20} MiB in the registry;"
        f" {pushed.file_count} files of {pushed.content_bytes >> 20} MiB",
    )
    assert share < (0.15 if pushed.full else 0.4)  # the quick image has little besides what is used
    assert host.templates()[name]["residence"] == "lazy"


def test_a_slow_fetch_stalls_only_its_reader_and_a_bad_one_is_an_io_error(host, registry, name):
    first, second = host.create(name), host.create(name)
    run(first, "md5sum /work/*.py; ls -l /data")
    stalled, release = threading.Event(), threading.Event()

    def stall_one(exchange):
        if not stalled.is_set():
            stalled.set()
            release.wait(600 * host.scale)

    registry.interfere = stall_one
    with ThreadPoolExecutor(1) as background:
        waiting = background.submit(reads_right, first, "/data/a")
        try:
            host.wait(stalled.is_set)
            assert reads_right(second, "/data/c")
            assert not waiting.done()
        finally:
            release.set()
        assert waiting.result()

    def corrupt(exchange):
        exchange.body = exchange.body[:100] + bytes(100) + exchange.body[200:]

    # From the middle, since the file's ends share chunks with its neighbours.
    middle = "dd of=/dev/null bs=4k skip=1536 count=1 iflag=direct if="
    run(second, f"cat /usr/bin/dd >/dev/null; {middle}/data/c")  # or the fault may hit dd itself
    for fault in (corrupt, lambda exchange: exchange.answer(503)):
        registry.interfere, registry.passed = fault, []
        with pytest.raises(CommandExitException, match=r"/data/b.*Input/output error"):
            run(second, f"{middle}/data/b")
        assert len(registry.passed) > 1, "it was tried again"
    registry.interfere = lambda _: None
    assert reads_right(second, "/data/b")


@pytest.mark.portable
def test_fetched_chunks_stay_within_the_limit(host, registry, name, sandbox):
    """`sandbox` keeps the memory of the base template in use, and so in the cache."""
    with host.configured(templates={"cache_mib": 32}):
        reader = host.create(name)
        host.wait_for_collection()
        assert all(reads_right(reader, path) for path in FILES)
        assert 4 << 20 < sum(status.size for status in files_below(host, host.home / "chunks").values()) <= 32 << 20
