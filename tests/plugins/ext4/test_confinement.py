"""What the real unpacker is left with while it works, and its limits."""

import asyncio
import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import zstandard

from agentenv_host.plugin.errors import HostError, InvalidError
from agentenv_host.plugin.file_tree import Attributes
from agentenv_plugins.ext4.provider import Ext4, Ext4Settings
from agentenv_plugins.ext4.stopwatch import Stopwatch
from agentenv_plugins.ext4.writer import format_image
from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.privileges import capabilities, statuses
from tests.images.oci import digest_of
from tests.images.tars import member, tar

PLAIN = tar(member("file", b"content" * (1 << 19)))


@pytest.fixture
def disk(tmp_path):
    format_image(tmp_path / "disk", 64 << 20)
    return tmp_path / "disk"


async def unpack(disk, chunks, scale=TIMEOUT_SCALE, **settings):
    filesystem = Ext4(Ext4Settings(**settings), scale)
    return await filesystem.apply_tar(disk, chunks, limit_bytes=1 << 40, folder=None, algorithm="sha256")


def unpackers_of(disk):
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return [Path("/proc", pid) for pid in children if str(disk) in Path("/proc", pid, "cmdline").read_text()]


async def test_the_editor_is_confined_too(disk):
    async def chunks():
        yield bytes(2 << 20)  # far more than the pipe holds, so it has begun to read
        (process,) = unpackers_of(disk)
        (status,) = statuses((process / "status").read_text())
        assert (int(status["Uid"].split()[0]) > 1 << 30, capabilities(status)) == (True, set())
        assert (os.listdir(process / "root"), (process / "environ").read_bytes()) == ([], b"")
        assert os.readlink(process / "ns/net") != os.readlink("/proc/self/ns/net")
        assert len(os.listdir(process / "fd")) == 4
        yield b"end"

    written = (
        await Ext4(timeout_scale=TIMEOUT_SCALE).files(disk).write("/a", chunks(), Attributes(0, 0, 0), force=False)
    )
    assert (written.size, unpackers_of(disk)) == ((2 << 20) + 3, [])


async def test_it_has_no_privilege_no_file_no_network_and_no_secret(disk, monkeypatch):
    monkeypatch.setenv("AGENTENV_API_KEY", "secret")
    halfway, go_on = threading.Event(), threading.Event()

    def chunks():
        yield PLAIN[: 2 << 20]  # far more than the pipe holds, so it has begun to read
        halfway.set()
        go_on.wait()
        yield PLAIN[2 << 20 :]

    unpacking = asyncio.create_task(unpack(disk, chunks()))
    try:
        assert await asyncio.to_thread(halfway.wait, 60 * TIMEOUT_SCALE)
        (process,) = unpackers_of(disk)
        threads = list(process.glob("task/*"))
        assert len(threads) == 2
        for thread in threads:
            (status,) = statuses((thread / "status").read_text())
            (user,) = set(status["Uid"].split() + status["Gid"].split())
            assert (int(user) > 1 << 30, status["Groups"], status["NoNewPrivs"]) == (True, "", "1")
            assert capabilities(status) == set()
            for kind in ("net", "ipc"):
                assert os.readlink(thread / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
            assert os.listdir(thread / "root") == os.listdir(thread / "cwd") == []
            assert (thread / "root").stat().st_nlink == 0
        assert (process / "net/route").read_text().splitlines()[1:] == []
        held = sorted(re.sub(r":.*", "", str(fd.readlink())) for fd in process.glob("fd/*"))
        assert held == [str(disk), "pipe", "pipe", "pipe"]
        assert (process / "environ").read_bytes() == b""
        limits = dict(re.findall(r"Max (\w[\w ]+?)  +\S+ +(\S+)", (process / "limits").read_text()))
        assert [limits[name] for name in ("open files", "processes", "core file size")] == ["0"] * 3
        assert (limits["address space"], limits["cpu time"].isdigit()) == (str(4096 << 20), True)
    finally:
        go_on.set()
    assert await unpacking == digest_of(PLAIN)


def growing_headers():
    """A global header holds for all that follows it, so they add up."""
    for number in range(300):
        header, _ = member(str(number))
        yield header.create_pax_global_header({f"comment{number}": "x" * 1_000_000}) + header.tobuf()


def widest_zstd_window():
    options = zstandard.ZstdCompressionParameters.from_level(1, window_log=27)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    return [packer.compress(PLAIN) + packer.flush()]


@pytest.mark.parametrize("chunks", [growing_headers, widest_zstd_window])
async def test_a_layer_that_takes_too_much_memory_is_refused(disk, chunks):
    with pytest.raises(InvalidError, match=r"more than 128 MiB of memory.*ext4\.memory_mib"):
        await unpack(disk, chunks(), memory_mib=128)


async def test_the_default_has_room_for_the_widest_zstd_window(disk):
    assert await unpack(disk, widest_zstd_window()) == digest_of(PLAIN)


async def test_a_layer_that_takes_too_long_is_ended(disk):
    terabyte_of_zeros = [zstandard.compress(bytes(64 << 20))] * (1 << 14)
    with pytest.raises(HostError, match=r"more than 0\.5 s.*ext4\.timeout_s"):
        await unpack(disk, terabyte_of_zeros, scale=2, timeout_s=0.25)
    assert unpackers_of(disk) == []


async def test_the_wait_for_a_download_does_not_count(monkeypatch):
    now = [0]
    monkeypatch.setattr("agentenv_plugins.ext4.stopwatch.time", SimpleNamespace(monotonic=lambda: now[0]))

    def download():
        for _ in range(3):
            now[0] += 1000
            yield b"chunk"

    stopwatch = Stopwatch()
    for _ in stopwatch.stopped_for(download()):
        now[0] += 1
    reached, beyond = (asyncio.create_task(stopwatch.reach(limit_s)) for limit_s in (3, 4))
    await reached
    assert beyond.cancel()
