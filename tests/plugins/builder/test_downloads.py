import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentenv_host.plugin.errors import HostError, SourceError
from agentenv_plugins.builder.downloads import LAYERS_AT_ONCE, MIN_SPOOL_BYTES, Downloads
from agentenv_plugins.builder.spool import Spool
from tests.hosts.host import TIMEOUT_SCALE

PATIENCE_S = 60 * TIMEOUT_SCALE


def open_sizes(folder):
    """Of the files in it that this process has open."""
    sizes = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            sizes += [link.stat().st_size] if link.readlink().parent == folder else []
    return sizes


class FakeBlob:
    def __init__(self, *chunks):
        self._chunks = chunks
        self.asked = False
        self.ended = threading.Event()

    def chunks(self):
        self.asked = True
        return self._given()

    def _given(self):
        try:
            for chunk in self._chunks:
                if isinstance(chunk, Exception):
                    raise chunk
                yield chunk() if callable(chunk) else chunk
        finally:
            self.ended.set()


@pytest.mark.parametrize("capacity_bytes", [1, 7, 1000, 4096])
def test_a_spool_gives_all_in_order_through_a_nameless_file_of_its_capacity(tmp_path, capacity_bytes):
    rng = random.Random(capacity_bytes)
    chunks = [rng.randbytes(rng.randrange(3 * capacity_bytes)) for _ in range(100)]
    with closing(Spool(chunks, tmp_path, capacity_bytes)) as spool:
        assert b"".join(spool.chunks()) == b"".join(chunks)
        assert (open_sizes(tmp_path), os.listdir(tmp_path)) == ([capacity_bytes], [])


def test_only_the_layers_just_above_one_that_is_read_are_downloaded(tmp_path):
    blobs = [FakeBlob(b"%d" % number) for number in range(LAYERS_AT_ONCE + 3)]
    with closing(Downloads(blobs, tmp_path)) as downloads:
        downloads.chunks(0)  # converted already, and so never read
        assert list(downloads.chunks(1)) == [b"1"]
        assert [blob.asked for blob in blobs] == [False, *[True] * LAYERS_AT_ONCE, False, False]
        assert all(blob.ended.wait(PATIENCE_S) for blob in blobs if blob.asked)
        assert open_sizes(tmp_path) == [1] * (LAYERS_AT_ONCE - 1)
        assert [list(downloads.chunks(index)) for index in (2, 3)] == [[b"2"], [b"3"]]
    assert open_sizes(tmp_path) == []


def test_a_later_layers_error_waits_for_its_turn_and_follows_its_bytes(tmp_path):
    blobs = [FakeBlob(b"good"), FakeBlob(b"start", SourceError("broken"))]
    with closing(Downloads(blobs, tmp_path)) as downloads:
        first, second = downloads.chunks(0), downloads.chunks(1)
        assert next(first) == b"good"
        assert blobs[1].ended.wait(PATIENCE_S)
        assert (list(first), next(second)) == ([], b"start")
        with pytest.raises(SourceError, match="broken"):
            next(second)


def test_a_nearly_full_disk_gets_small_spools(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10 << 20))
    with closing(Downloads([FakeBlob(bytes(3 * MIN_SPOOL_BYTES))], tmp_path)) as downloads:
        assert {max(open_sizes(tmp_path)) for _ in downloads.chunks(0)} == {MIN_SPOOL_BYTES}


def test_closing_frees_the_files_and_the_reader_while_a_download_hangs(tmp_path):
    release = threading.Event()
    hanging = FakeBlob(b"start", lambda: release.wait() and b"late")
    endless = FakeBlob(*[bytes(1 << 20)] * 100_000)
    downloads = Downloads([hanging, endless], tmp_path)
    reader = downloads.chunks(0)
    assert next(reader) == b"start"
    with ThreadPoolExecutor(1) as background:
        waiting = background.submit(next, reader)
        downloads.close()
        assert open_sizes(tmp_path) == []
        with pytest.raises(HostError, match="cancelled"):
            waiting.result()
    with pytest.raises(HostError, match="cancelled"):
        next(downloads.chunks(1))
    release.set()
    assert hanging.ended.wait(PATIENCE_S)
    assert endless.ended.wait(PATIENCE_S)
