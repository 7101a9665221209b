"""The real reader: what it answers, what it is left with, and whom it blames."""

import asyncio
import io
import os
import re
import signal
import stat
import struct
from pathlib import Path

import pytest

from agentenv_host.plugin.errors import HostError, InvalidError, NotFoundError, WorkloadError
from agentenv_host.plugin.filesystem_reader import PatchStep
from agentenv_plugins.ext4.provider import Ext4
from agentenv_plugins.ext4.settings import Ext4Settings
from agentenv_plugins.ext4.writer import apply_tar, format_image
from tests.hosts.host import TIMEOUT_SCALE
from tests.hosts.privileges import capabilities, statuses
from tests.images.tars import member, symlink, tar
from tests.plugins.ext4 import disks
from tests.plugins.ext4.disks import BLOCK, block_of, changes, copy, debugfs, overwrite

CONTENT = bytes(range(256)) * 1000


@pytest.fixture
def disk(tmp_path):
    format_image(disk := tmp_path / "disk", 16 << 20)
    links = symlink("app/up", "../../../app"), symlink("app/host", "/etc/passwd"), symlink("app/loop", "loop")
    apply_tar(disk, io.BytesIO(tar(member("app/file", CONTENT, uid=70_000, mtime=1.5), member("app/\udcff"), *links)))
    return disk


def reader_for(disk, **settings):
    return Ext4(Ext4Settings(**settings), TIMEOUT_SCALE).reader(disk.parent)


async def test_it_lists_and_reads_and_follows_links_only_within_the_disk(disk):
    reader = reader_for(disk)
    listed = {entry.path: entry for entry in await reader.entries(disk, b"/app/up/")}
    assert list(listed) == [b"/app/file", b"/app/host", b"/app/loop", b"/app/up", b"/app/\xff"]
    file = listed[b"/app/file"]
    assert (file.mode, file.uid, file.size, file.mtime_ns) == (stat.S_IFREG | 0o644, 70_000, len(CONTENT), 15 * 10**8)
    assert [entry.target for entry in await reader.entries(disk, b"/app/host")] == [b"/etc/passwd"]
    assert await reader.read(disk, b"/app/up/file", 5000, 1 << 20) == CONTENT[5000:]
    for path, error in ((b"/app/host", NotFoundError), (b"/app/loop", NotFoundError), (b"/app", InvalidError)):
        with pytest.raises(error):
            await reader.read(disk, path, 0, 10)


def deep_tree(disk):
    debugfs(disk, *(f"{command} {'d' * 250}" for _ in range(17) for command in ("mkdir", "cd")))


WRECKS = {
    "superblock: Bad magic": lambda disk: overwrite(disk, 1024, bytes(1024)),
    "superblock: .* corrupt": lambda disk: debugfs(disk, "ssv blocks_count 30000"),
    "superblock: .* unsupported": lambda disk: debugfs(disk, "feature inline_data"),
    "directory at inode .* checksum": lambda disk: overwrite(disk, block_of(disk, "/app") * BLOCK + 40, b"!"),
    "two names": lambda disk: debugfs(disk, "mkdir /app/inner", "ln /app /app/inner/outer"),
    "impossible entry": lambda disk: debugfs(disk, "ln <8> /app/journal"),
    "is free": lambda disk: debugfs(disk, "clri /app/file"),
    "impossible size": lambda disk: debugfs(disk, "sif /app/file size 0x7000000000000000"),
    "outside the filesystem": lambda disk: debugfs(disk, "sif /app/file block[5] 4090"),
    "extents of inode": lambda disk: debugfs(disk, "sif /app/file block[1] 0x10004"),  # its data is taken for a node
    "journal has no superblock": lambda disk: (
        overwrite(disk, block_of(disk, "<8>") * BLOCK, b"!"),
        debugfs(disk, "feature needs_recovery"),
    ),
    "path of over 4095 bytes": deep_tree,
}


@pytest.mark.parametrize("message", WRECKS)
def test_a_wrecked_filesystem_is_the_workloads_fault(disk, message):
    WRECKS[message](wrecked := copy(disk, "wrecked"))
    with pytest.raises(WorkloadError, match=message):
        changes(disk, wrecked)


def test_so_is_a_name_that_is_there_twice_though_once_in_a_block_that_did_not_change(disk):
    debugfs(disk, "expand_dir /app", "feature -metadata_csum")
    record = struct.pack("<IHBB4s", 11, BLOCK, 4, 2, b"file")
    overwrite(wrecked := copy(disk, "wrecked"), block_of(disk, "/app", 1) * BLOCK, record)
    with pytest.raises(WorkloadError, match="has one twice"):
        changes(disk, wrecked)


def test_a_wreck_outside_the_paths_does_not_keep_them_from_being_graded(disk):
    deep_tree(wrecked := copy(disk, "wrecked"))
    debugfs(wrecked, "sif /app/file uid 1")
    assert disks.patched_paths(disk, wrecked, b"/app") == {b"/app/file"}


def test_the_holes_of_a_huge_file_cost_nothing(disk):
    debugfs(one := copy(disk, "one"), f"sif /app/file size {1 << 43}")
    debugfs(other := copy(one, "other"), "sif /app/file atime 5")
    assert changes(one, other) == {}
    steps = list(PatchStep.read_lines(disks.patch(disk, one, b"/")))
    assert (sum(len(step.data) for step in steps) < 2 * len(CONTENT), steps[-1].size) == (True, 1 << 43)


async def test_an_answer_past_a_limit_is_refused_with_its_setting(disk):
    with pytest.raises(WorkloadError, match=r"over 4 paths.*ext4.max_paths"):
        await reader_for(disk, max_paths=4).entries(disk, b"/app")
    apply_tar(disk, io.BytesIO(tar(*(symlink(f"many/{number}", "t" * 4000) for number in range(250)))))
    with pytest.raises(WorkloadError, match=r"over 1 MiB.*ext4.max_answer_mib"):
        await reader_for(disk, max_answer_mib=1).entries(disk, b"/many")
    debugfs(disk, f"sif /app/file size {1 << 40}")
    with pytest.raises(WorkloadError, match=r"128 MiB of memory"):
        await reader_for(disk, memory_mib=128).read(disk, b"/app/file", 0, 1 << 30)


@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [
        (signal.SIGKILL, HostError, "died with status -9"),
        (signal.SIGSEGV, WorkloadError, "makes the reader crash"),
        (signal.SIGXCPU, WorkloadError, "read_processor_s"),
    ],
)
async def test_it_has_no_privilege_and_only_an_end_that_the_disk_can_cause_is_blamed_on_that(
    disk, ending, error, message
):
    def confined():
        for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            if re.search(r"Max file size +\d", Path("/proc", pid, "limits").read_text()):  # which comes last
                return Path("/proc", pid)
        return None

    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as full:  # noqa: ASYNC230
        full.write(bytes(1 << 16))  # so that it waits with its answer
        indexing = asyncio.create_task(reader_for(disk)._run("entries", [disk], full, 1 << 20, [b"/"]))
        while not (process := confined()):
            assert not indexing.done(), indexing.result()
            await asyncio.sleep(0.01)
        (status,) = statuses((process / "status").read_text())
        assert (int(status["Uid"].split()[0]) > 1 << 30, capabilities(status)) == (True, set())
        assert (os.listdir(process / "root"), (process / "environ").read_bytes()) == ([], b"")
        assert os.readlink(process / "ns/net") != os.readlink("/proc/self/ns/net")
        assert sorted(os.listdir(process / "fd")) == ["0", "1", "2", "3"]
        assert not (process / "fd/3").lstat().st_mode & stat.S_IWUSR
        os.kill(int(process.name), ending)
        with pytest.raises(error, match=message):
            await indexing


async def test_a_disk_that_cannot_be_read_is_the_hosts_fault(disk):
    with pytest.raises(HostError):
        await reader_for(disk).entries(disk.with_name("absent"), b"/")
