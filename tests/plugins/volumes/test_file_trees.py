"""A volume's files behave alike through the confined editor, and through the envd of a guest that has it mounted."""

import asyncio
import os
import random
import stat
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentenv_host.plugin.errors import ConflictError, InvalidError, NotFoundError, WorkloadError
from agentenv_host.plugin.file_tree import Attributes
from agentenv_plugins.ext4.provider import Ext4
from agentenv_plugins.ext4.reading import journal
from agentenv_plugins.ext4.reading.volume import Volume
from agentenv_plugins.ext4.writer import format_image
from agentenv_plugins.volumes.guest_files import GuestFiles
from tests.envd.conftest import _running_envd
from tests.hosts.host import TIMEOUT_SCALE
from tests.plugins.ext4.disks import copy, mounted, overwrite

OWNED = Attributes(70_000, 7, 0o4750)
DATA = random.Random(0).randbytes(1_300_000)


@pytest.fixture
def disk(tmp_path):
    format_image(disk := tmp_path / "disk", 16 << 20)
    with mounted(disk) as folder:
        root = Path(os.fsdecode(folder))
        (root / "lost+found").rmdir()
        (root / "app").mkdir()
        (root / "app/file").write_text("old")
        for name, target in {"up": "../../../app", "host": "/etc/passwd", "loop": "loop", "link": "/app/file"}.items():
            (root / "app" / name).symlink_to(target)
        os.mkfifo(root / "app/fifo")
    return disk


def editor_for(disk):
    return Ext4(timeout_scale=TIMEOUT_SCALE).files(disk)


@contextmanager
def through_envd(root):
    def post(request):
        reply = envd.http.post("/volume", json=request | {"root": root}, headers={"X-Agentenv-Control": "1"})
        return reply.status_code, reply.content

    with _running_envd() as envd:
        yield GuestFiles(lambda request: asyncio.to_thread(post, request))


def assert_sound(disk):
    done = subprocess.run(["/sbin/e2fsck", "-fn", disk], capture_output=True, text=True)
    assert (done.returncode, "? no" in done.stdout) == (0, False), done.stdout


@pytest.fixture(params=["editor", "guest"])
def files(request, disk):
    if request.param == "editor":
        yield editor_for(disk)
    else:
        with mounted(disk) as folder, through_envd(os.fsdecode(folder)) as files:
            yield files


async def chunks_of(data):
    for at in range(0, len(data), 300_000):
        yield data[at : at + 300_000]


async def content(files, path):
    return b"".join([chunk async for chunk in files.read(path)])


async def test_files_are_written_changed_listed_and_removed(files):
    began_ns = time.time_ns() - 2 * 10**9
    written = await files.write("/a/b/data", chunks_of(DATA), OWNED, force=True)
    assert (written.mode, written.uid, written.gid, written.size) == (stat.S_IFREG | 0o4750, 70_000, 7, len(DATA))
    assert min(written.atime_ns, written.mtime_ns, written.ctime_ns) > began_ns
    assert await content(files, "/a/b/data") == DATA

    changed = await files.change("/a/b/data", Attributes(uid=0))
    assert (changed.mode, changed.uid, changed.gid, changed.mtime_ns) == (written.mode, 0, 7, written.mtime_ns)
    await files.write("/app/link", chunks_of(b""), OWNED, force=True)
    assert await content(files, "/app/up/file") == b""
    assert (await files.status("/app/link")).target == b"/app/file"
    assert (await files.make_directory("/a", OWNED, force=True)).mode == stat.S_IFDIR | 0o777

    assert {each.path for each in await files.entries("/a", 1)} == {b"/a/b"}
    await files.remove("/app/up")
    assert (await files.status("/app/file")).size == 0
    await files.remove("/app")
    assert {each.path for each in await files.entries("/", 3)} == {b"/a", b"/a/b", b"/a/b/data"}


async def test_each_refusal_has_its_kind_and_no_link_leads_out(files):
    def write(path, force=False):
        return files.write(path, chunks_of(DATA), OWNED, force=force)

    for error, attempts in {
        NotFoundError: [
            *(files.status("/app/file/x"), files.entries("/none", 1), content(files, "/app/host")),
            *(write("/none/x"), files.change("/app/host", OWNED), files.remove("/none")),
        ],
        ConflictError: [write("/app/file"), write("/", True), files.make_directory("/app/file", OWNED, force=True)],
        InvalidError: [content(files, "/app/fifo"), files.entries("/app/file", 1), write("/app/file/x", True)],
    }.items():
        for attempt in attempts:
            with pytest.raises(error):
                await attempt
    assert await content(files, "/app/file") == b"old"
    assert [each.path for each in await files.entries("/", 1)] == [b"/app"]


async def test_a_file_that_does_not_fit_is_refused(files):
    with pytest.raises(InvalidError, match="No space left"):
        await files.write("/large", chunks_of(DATA * 13), OWNED, force=False)


async def test_an_upload_through_a_guest_that_breaks_off_leaves_the_old_file(disk):
    async def breaking():
        yield DATA
        raise InvalidError("cut short")

    with mounted(disk) as folder, through_envd(os.fsdecode(folder)) as files:
        with pytest.raises(InvalidError, match="cut short"):
            await files.write("/app/file", breaking(), OWNED, force=True)
        assert (os.listdir(folder), await content(files, "/app/file")) == ([b"app"], b"old")


async def test_a_guest_lists_a_large_directory_in_pages(disk):
    with mounted(disk) as folder, through_envd(os.fsdecode(folder)) as files:
        for number in range(400):
            os.symlink("x" * 4000, folder + b"/\xff%d" % number)
        assert sorted(each.path[1:] for each in await files.entries("/", 1)) == sorted(os.listdir(folder))


async def test_a_guest_that_has_unmounted_the_volume_says_so(tmp_path):
    with through_envd(str(tmp_path)) as files, pytest.raises(ConflictError, match="unmounted"):
        await files.make_directory("/new", OWNED, force=False)


@pytest.mark.parametrize("reply", [(200, b"[]"), (200, b'{"path": "", "mode": -1}'), (500, b"\xff"), (404, b"{}")])
async def test_a_guest_that_answers_nonsense_is_blamed(reply):
    with pytest.raises(WorkloadError, match="nonsense"):
        await GuestFiles(lambda _: asyncio.sleep(0, reply)).status("/")


async def test_the_editor_replays_the_journal_of_a_filesystem_that_was_never_unmounted(disk):
    with mounted(disk) as folder, open(folder + b"/flushed", "wb") as file:  # noqa: ASYNC230
        file.seek(5000)
        file.write(DATA)
        file.truncate(3_000_000)
        file.flush()
        os.fsync(file.fileno())
        crashed = copy(disk, "crashed")
    with crashed.open("rb") as opened:
        assert journal.needs_replay(Volume(opened.fileno()))

    await editor_for(crashed).write("/app/new", chunks_of(DATA), OWNED, force=False)
    assert await content(editor_for(crashed), "/flushed") == (bytes(5000) + DATA).ljust(3_000_000, b"\0")
    with mounted(crashed) as folder:
        assert Path(os.fsdecode(folder), "app/new").read_bytes() == DATA  # noqa: ASYNC240
    assert_sound(crashed)


async def test_the_editor_blames_a_corrupt_filesystem(disk):
    overwrite(disk, 1024 + 4, b"\xff" * 40)
    with pytest.raises(WorkloadError, match="corrupt"):
        await editor_for(disk).remove("/app")
