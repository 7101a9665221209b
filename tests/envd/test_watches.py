import asyncio
import signal
from os import kill

import pytest
from e2b import FileNotFoundException, InvalidArgumentException, RateLimitException, SandboxException

from envd import watched_directory
from envd.errors import InvalidRequest
from envd.watch_service import MAX_WATCHES
from envd.watched_directory import WatchedDirectory


def news(watch):
    return [f"{event.type.value} {event.name}" for event in watch.get_new_events()]


def test_a_poll_returns_each_change_so_far_once(sandbox, folder):
    (folder / "sub").mkdir()
    watch = sandbox.files.watch_dir(str(folder))
    sandbox.files.write(f"{folder}/a", bytes(1 << 20))
    assert news(watch) == ["create a", "chmod a", "write a"]
    (folder / "a").rename(folder / "b")
    (folder / "b").unlink()
    (folder / "sub/unseen").touch()
    assert news(watch) == ["rename a", "create b", "remove b"]
    assert news(watch) == []
    watch.stop()
    with pytest.raises(SandboxException, match="not found"):
        watch.stop()


def test_a_recursive_watch_follows_directories_as_they_come_move_and_go(envd, sandbox, folder):
    top = folder / "top"
    (top / "old/deep").mkdir(parents=True)
    watch = sandbox.files.watch_dir(str(top), recursive=True)
    # Stopped, envd learns of these only when all have happened.
    kill(envd.pid, signal.SIGSTOP)
    try:
        (top / "new/er").mkdir(parents=True)
        (top / "new/er/file").write_text("x")
        (top / "old").rename(top / "renamed")
        (top / "renamed/deep/one").mkdir()
    finally:
        kill(envd.pid, signal.SIGCONT)
    assert news(watch) == [
        *("create new", "create new/er", "create new/er/file", "write new/er/file"),
        *("rename old", "create renamed", "create renamed/deep/one"),
    ]
    (top / "renamed").rename(folder / "outside")
    (folder / "outside/deep/two").mkdir()
    assert news(watch) == ["rename renamed"]
    watch.stop()


async def test_a_stream_carries_entries_and_its_end_frees_the_watch(fresh_envd, folder, eventually):
    fresh_envd.init()
    events = asyncio.Queue()
    watch = await fresh_envd.async_sdk().files.watch_dir(str(folder), events.put_nowait, include_entry=True)
    (folder / "sub").mkdir()
    assert (await events.get()).entry.path == f"{folder}/sub"
    (folder / "sub").rmdir()
    removal = await events.get()
    assert (removal.type.value, removal.entry) == ("remove", None)
    assert "anon_inode:inotify" in fresh_envd.descriptors()
    await watch.stop()
    await asyncio.to_thread(eventually, lambda: "anon_inode:inotify" not in fresh_envd.descriptors())


def test_only_a_directory_can_be_watched(sandbox, folder):
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir(f"{folder}/file")
    (folder / "file").touch()
    with pytest.raises(InvalidArgumentException):
        sandbox.files.watch_dir(f"{folder}/file")


def test_a_network_mount_is_watched_only_on_request(monkeypatch):
    monkeypatch.setattr(watched_directory, "NETWORK_FILESYSTEMS", {"proc"})
    directory = WatchedDirectory("/proc", recursive=False)
    with pytest.raises(InvalidRequest, match="network mount"):
        directory.start(allow_network_mounts=False)
    directory.start(allow_network_mounts=True)
    directory.inotify.close()


def test_a_watch_that_nobody_reads_ends_with_an_error(sandbox, folder):
    files = [folder / (letter * 250) for letter in "ab"]
    watch = sandbox.files.watch_dir(str(folder), include_entry=True)
    for file in files * 2000:
        file.touch()
    assert len(news(watch)) < 4000
    with pytest.raises(SandboxException, match="watch again"):
        news(watch)
    watch.stop()


def test_the_number_of_watches_is_bounded(fresh_envd, folder):
    fresh_envd.init()
    files = fresh_envd.sdk().files
    watches = [files.watch_dir(str(folder)) for _ in range(MAX_WATCHES)]
    with pytest.raises(RateLimitException):
        files.watch_dir(str(folder))
    watches[0].stop()
    files.watch_dir(str(folder))
