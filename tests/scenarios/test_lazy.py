"""One host pulls, runs, snapshots and pushes an image. The host under test starts it without downloading it."""

import hashlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from e2b import CommandExitException, Sandbox

from tests.hosts.files import files_below
from tests.hosts.local import local_host
from tests.images import pytest_image, stock
from tests.images.oci import layer
from tests.images.redirects import Redirects
from tests.images.tars import member
from tests.plugins.ublk_overlaybd.lazy_layers import forge
from tests.scenarios.shell import run

pytestmark = pytest.mark.full_in_lab

FILES = {f"/data/{name}": random.Random(name).randbytes(12 << 20) for name in "abc"}
READ_MIDDLE = "dd of=/dev/null bs=4k skip=1536 count=1 iflag=direct if="
"""A file's ends share chunks with its neighbours, and come with the reads of those."""


@pytest.fixture(scope="module")
def maker(bare_registry, tmp_path_factory):
    with local_host(tmp_path_factory.mktemp("maker"), small_disk=False) as maker, bare_registry.serving(maker):
        yield maker


@pytest.fixture(scope="module")
def pushed(request, bare_registry, maker):
    full = request.config.getoption("full")
    image, content_bytes, file_count = pytest_image.build(1 << 30 if full else 0)
    assert not full or (content_bytes >= 1 << 30 and file_count >= 20_000), "this machine has too few files"
    bare_registry.publish("large:tars", image.plus(layer(*(member(path[1:], FILES[path]) for path in FILES))))
    pytest_image.push_as_lazy(maker, "large:tars", "large:lazy")
    maker.clear()
    maker.empty_pool()
    layers = bare_registry.manifest("large:lazy")["layers"]
    return SimpleNamespace(
        full=full,
        stored_bytes=sum(each["size"] for each in layers),
        data_digest=layers[1 + len(image.layers)]["digest"],  # the empty filesystem comes first
        content_bytes=content_bytes,
        file_count=file_count,
    )


@pytest.fixture
def name(host, pushed):
    return f"{host.registry}/large:lazy"


def reads_right(sandbox, path):
    return run(sandbox, f"md5sum {path}").split()[0] == hashlib.md5(FILES[path]).hexdigest()


def test_a_cold_boot_and_a_test_suite_fetch_little_of_the_image(host, registry, pushed, name, record_property):
    assert host.run("find", host.home / "chunks", "-mindepth", "2") == ""
    registry.interfere = redirects = Redirects(registry.registry, host.registry)
    pytest_image.run_suite(sandbox := host.create(name))
    share = registry.sent_bytes / pushed.stored_bytes
    record_property(
        "fetched",
        f"{registry.sent_bytes >> 20} MiB, {share:.1%} of the {pushed.stored_bytes >> 20} MiB in the registry;"
        f" {pushed.file_count} files of {pushed.content_bytes >> 20} MiB",
    )
    assert share < (0.15 if pushed.full else 0.4)  # the quick image has little besides what is used
    assert host.templates()[name]["residence"] == "lazy"
    assert {method for method, *_ in registry.passed} == {"GET"}

    # The link that it has kept expires. Another then serves the 48 chunks of a file, in joined ranges.
    run(sandbox, f"{READ_MIDDLE}/data/a")
    redirects.signature += 1
    registry.passed.clear()
    digest = run(sandbox, "dd if=/data/b bs=64k iflag=direct | md5sum").split()[0]
    assert digest == hashlib.md5(FILES["/data/b"]).hexdigest()
    replies = Counter(status for _, path, status, _ in registry.passed if path.endswith(pushed.data_digest))
    assert 0 < replies[403] <= replies[307] < replies[206] < 24


def test_a_slow_fetch_stalls_only_its_reader_and_a_bad_one_is_an_io_error(host, registry, name):
    first, second = host.create(name), host.create(name)
    for each in (first, second):  # or the fetch that stalls could be one for the writeback of what its start wrote
        run(each, "md5sum /work/*.py; ls -l /data; sync")
    stalled, release = threading.Event(), threading.Event()

    def stall_one(exchange):
        if exchange.gives_blob and not stalled.is_set():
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

    run(second, f"cat /usr/bin/dd >/dev/null; {READ_MIDDLE}/data/c")  # or the fault may hit dd itself
    for fault in (corrupt, forge, lambda exchange: exchange.answer(503)):
        registry.interfere, registry.passed = fault, []
        with pytest.raises(CommandExitException, match=r"/data/b.*Input/output error"):
            run(second, f"{READ_MIDDLE}/data/b")
        assert len(registry.passed) > 1, "it was tried again"
    registry.interfere = lambda _: None
    assert reads_right(second, "/data/b")


@pytest.mark.production
def test_with_async_disks_a_guest_answers_while_its_disk_waits(host, registry, name):
    stalled, release = threading.Event(), threading.Event()

    def stall(exchange):
        if exchange.gives_blob:
            stalled.set()
            release.wait(600 * host.scale)

    with ExitStack() as undo:
        undo.callback(host.restart_agent)
        undo.callback(host.reload)
        host.reload(firecracker={"async_disks": True})
        host.restart_agent()
        booted = host.api("POST", "/sandboxes", {"templateID": name, "memory": False, "timeout": 3600})
        sandbox = Sandbox.connect(booted.raise_for_status().json()["sandboxID"], **host.sdk_options())
        sandbox.files.write("/dev/shm/note", "in memory")
        run(sandbox, f"echo kept >/root/file; {READ_MIDDLE}/data/c", user="root")
        sandbox.pause()
        sandbox.connect()

        registry.interfere = stall
        undo.callback(release.set)
        reading = sandbox.commands.run(f"{READ_MIDDLE}/data/a", background=True, timeout=0)
        host.wait(stalled.is_set)
        assert sandbox.files.read("/dev/shm/note", request_timeout=10 * host.scale) == "in memory"
        release.set()
        assert reading.wait().exit_code == 0
        assert run(sandbox, "cat /root/file", user="root") == "kept\n"


@pytest.mark.portable
def test_fetched_chunks_stay_within_the_limit(host, registry, name, sandbox):
    """`sandbox` keeps the memory of the base template in use, and so in the cache."""
    with host.configured(templates={"cache_mib": 32}):
        reader = host.create(name)
        host.wait_for_collection()
        assert all(reads_right(reader, path) for path in FILES)
        assert 4 << 20 < sum(status.size for status in files_below(host, host.home / "chunks").values()) <= 32 << 20


def chunks_with(host, text):
    """The numbers of the cached chunks that hold it."""
    found = host.execute(["grep", "-rlsF", text, str(host.home / "chunks")]).stdout
    return [int(Path(path).stem) for path in found.split()]


def test_what_a_guest_read_on_one_node_is_fetched_ahead_on_another(host, registry, maker):
    filler, read_needle = random.Random(1).randbytes(4 << 20), "dd if=/haystack bs=16 skip=262144 count=1"
    haystack = filler + b"the first needle" + filler + b"the other needle" + filler
    tars = f"{maker.registry}/traced:tars"
    registry.publish("traced:tars", image := stock.busybox().plus(layer(member("haystack", haystack))))
    maker.reconfigure(overlaybd={"write_traces": True})
    maker.agentenv("template", "pull", tars)
    maker.agentenv("template", "push", tars, f"{maker.registry}/traced:lazy")
    manifest = registry.registry.manifest("traced:lazy")

    with maker.create(f"{maker.registry}/traced:lazy") as first:
        assert run(first, read_needle) == "the first needle"
    (number,) = chunks_with(maker, "the first needle")
    maker.wait(lambda: number in registry.registry.trace("traced", manifest["layers"][len(image.layers)]["digest"]), 60)
    assert registry.registry.manifest("traced:lazy") == manifest

    second = host.create(f"{host.registry}/traced:lazy")
    run(second, "head -c 1 /haystack >/dev/null")  # in case its boot has read nothing of that layer
    host.wait(lambda: chunks_with(host, "the first needle") == [number], 60)
    assert chunks_with(host, "the other needle") == []
    assert run(second, read_needle) == "the first needle"
