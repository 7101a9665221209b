"""Other nodes change the shared folder between any two system calls of this one."""

import errno
import os

import pytest

from agentenv_host.plugin.errors import HostError, SourceError, UnavailableError
from agentenv_plugins.s3 import folder
from agentenv_plugins.s3.folder import FolderStore

KEY = "pins/a/b"


@pytest.fixture
async def store(tmp_path):
    await (store := FolderStore(tmp_path)).start()
    return store


def once_after(monkeypatch, call, act):
    real = getattr(os, call)

    def interrupted(*arguments):
        monkeypatch.setattr(os, call, real)
        try:
            return real(*arguments)
        finally:
            act()

    monkeypatch.setattr(os, call, interrupted)


@pytest.mark.parametrize("was_there", [False, True])
def test_a_put_outlasts_the_removal_of_its_empty_folder(store, tmp_path, monkeypatch, was_there):
    (tmp_path / ("pins/a" if was_there else "pins")).mkdir(parents=True)
    once_after(monkeypatch, "mkdir", (tmp_path / "pins/a").rmdir)
    store.put(KEY, [b"x"])
    assert store.get(KEY) == b"x"


def test_a_put_succeeds_though_its_key_is_deleted_at_once(store, monkeypatch):
    once_after(monkeypatch, "replace", lambda: store.delete(KEY))
    store.put(KEY, [b"x"])
    assert store.keys("pins") == []


def test_a_put_whose_draft_is_removed_fails(store, tmp_path, monkeypatch):
    once_after(monkeypatch, "fsync", lambda: next((tmp_path / "drafts").iterdir()).unlink())
    with pytest.raises(UnavailableError, match="No such file"):
        store.put(KEY, [b"x"])


def test_a_file_in_the_place_of_its_folder_fails_a_put(store):
    store.put("pins/a", [])
    with pytest.raises(UnavailableError, match="Not a directory"):
        store.put(KEY, [])


async def test_a_start_removes_the_drafts_of_dead_nodes_and_no_others(store, tmp_path):
    for name in ("abandoned", "under-way"):
        (tmp_path / "drafts" / name).touch()
    os.utime(tmp_path / "drafts/abandoned", (0, 0))
    await store.start()
    assert os.listdir(tmp_path / "drafts") == ["under-way"]


async def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "drafts").touch()
    with pytest.raises(HostError, match=f"cannot use {tmp_path} as the snapshot store"):
        await FolderStore(tmp_path).start()


def go_stale(monkeypatch, times):
    """The next reads fail as they do on NFS after its server has restarted."""
    real, failures = os.pread, [OSError(errno.ESTALE, "Stale file handle")] * times

    def pread(*arguments):
        if failures:
            raise failures.pop()
        return real(*arguments)

    monkeypatch.setattr(os, "pread", pread)
    monkeypatch.setattr(folder, "RETRY_S", 0)


@pytest.mark.parametrize("read", [lambda blob: blob.read(0, 4), lambda blob: b"".join(blob.unchecked_chunks())])
def test_a_read_that_fails_is_retried(store, monkeypatch, read):
    store.put(KEY, [b"data"])
    go_stale(monkeypatch, 2)
    assert read(store.blob(KEY, "unchecked", 4)) == b"data"


def test_a_read_that_keeps_failing_says_why(store, monkeypatch):
    store.put(KEY, [b"data"])
    go_stale(monkeypatch, 100)
    with pytest.raises(SourceError, match="Stale file handle"):
        store.blob(KEY, "unchecked", 4).read(0, 4)
