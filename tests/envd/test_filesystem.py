import os
from datetime import UTC, datetime

import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException, SandboxException

from envd import directories
from envd.errors import RequestError


def test_an_entry_describes_the_file(sandbox, folder):
    file = folder / "file"
    file.write_text("12345")
    os.chown(file, 0, 54321)
    file.chmod(0o640)
    os.utime(file, ns=(0, 1_000_000_000_250_000_000))
    info = sandbox.files.get_info(str(file))
    assert (info.name, info.path, info.type, info.size) == ("file", str(file), FileType.FILE, 5)
    assert (info.mode, info.permissions, info.owner, info.group) == (0o640, "-rw-r-----", "root", "54321")
    assert info.modified_time == datetime(2001, 9, 9, 1, 46, 40, 250_000, UTC)
    assert not sandbox.files.exists(f"{file}/below")


def test_a_listing_is_sorted_depth_first_and_survives_odd_entries(sandbox, folder):
    (folder / "a/b/c").mkdir(parents=True)
    (folder / "a.link").symlink_to("a")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / os.fsdecode(b"pipe\xff"))
    listed = sandbox.files.list(str(folder), depth=2)
    assert [(os.path.relpath(info.path, folder), info.symlink_target, info.symlink_target_type) for info in listed] == [
        ("a", None, None),
        ("a/b", None, None),
        ("a.link", f"{folder}/a", FileType.DIR),
        ("loop", "loop", None),
        ("pipe\ufffd", None, None),
    ]
    assert [info.name for info in sandbox.files.list(f"{folder}/a.link")] == ["b"]
    assert sandbox.files.list(f"{folder}/a/b/c") == []
    with pytest.raises(FileNotFoundException):
        sandbox.files.list(f"{folder}/absent")


def test_a_walk_refuses_to_hold_too_many_names(folder, monkeypatch):
    monkeypatch.setattr(directories, "MAX_LISTING_ENTRIES", 2)
    for name in "abc":
        (folder / name).touch()
    with pytest.raises(RequestError, match="more than 2 entries"):
        next(directories.walk(str(folder), 1))


async def test_make_dir_makes_parents_for_the_user_and_says_what_existed(envd, folder):
    files = envd.async_sdk().files
    assert await files.make_dir(f"{folder}/a/b")
    assert not await files.make_dir(f"{folder}/a/b")
    assert [(folder / name).owner() for name in ("a", "a/b")] == ["nobody", "nobody"]
    (folder / "file").touch()
    with pytest.raises(InvalidArgumentException):
        await files.make_dir(f"{folder}/file")


def test_a_move_makes_parents_only_when_there_is_something_to_move(sandbox, folder):
    with pytest.raises(FileNotFoundException):
        sandbox.files.rename(f"{folder}/old", f"{folder}/a/new")
    assert not (folder / "a").exists()
    (folder / "old").write_text("text")
    assert sandbox.files.rename(f"{folder}/old", f"{folder}/a/new").path == f"{folder}/a/new"
    assert (folder / "a/new").read_text() == "text"
    (folder / "b").mkdir()
    with pytest.raises(SandboxException, match="not empty"):
        sandbox.files.rename(f"{folder}/b", f"{folder}/a")


def test_remove_takes_a_tree_but_never_follows_a_link(sandbox, folder):
    (folder / "kept/inner").mkdir(parents=True)
    (folder / "tree/deep").mkdir(parents=True)
    for link in ("link", "tree/deep/link"):
        (folder / link).symlink_to(folder / "kept")
    for name in ("link/", "tree", "absent"):
        sandbox.files.remove(f"{folder}/{name}")
    assert sorted(path.name for path in folder.rglob("*")) == ["inner", "kept"]
