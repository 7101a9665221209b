"""The reader's list of changes and its patch, against what the kernel finds in the same two filesystems."""

import io
import json
import os
import random
import subprocess
import sys

import pytest

from agentenv_host.plugin.errors import UnreplayedError, WorkloadError
from agentenv_host.plugin.filesystem_reader import Change
from agentenv_plugins.changes.grading import checked_batches
from agentenv_plugins.ext4.writer import apply_tar, format_image
from tests.hosts.host import REPOSITORY
from tests.images.random_edits import Editor, describe, differences
from tests.images.tars import hard_link, member, symlink, tar, xattrs
from tests.images.trees import check_filesystem
from tests.plugins.ext4 import disks
from tests.plugins.ext4.disks import BLOCK, block_of, changes, copy, debugfs, mounted, overwrite

APPLY = """
import json, os, sys
from envd import patching
batches = json.load(sys.stdin)
os.chroot(sys.argv[1])
for steps in batches:
    patching.apply(steps)
"""


def disk_with(path, *members, inodes=1024):
    format_image(path, 16 << 20, inodes=inodes)
    apply_tar(path, io.BytesIO(tar(*members)))
    return path


def apply_patch(old, new, root, *roots):
    """As a grader does, to `root`, where a copy of the old filesystem is mounted."""
    batches = json.dumps(list(checked_batches(disks.patch(old, new, *roots), roots)))
    subprocess.run(
        [sys.executable, "-SBc", APPLY, root], input=batches, text=True, cwd=REPOSITORY / "guest", check=True
    )


@pytest.fixture
def old(tmp_path):
    files = member("tests/test.py", b"assert ok\n" * 1000), hard_link("twin", "tests/test.py"), symlink("lib", "tests")
    noted = member("app/noted", b"text", pax_headers=xattrs({"user.note": b"v" * 500}))
    return disk_with(tmp_path / "old", *files, noted, member("app/src/main.py", b"main"), symlink("long", "t" * 100))


@pytest.fixture
def new(old):
    return copy(old, "new")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(100 if metafunc.config.getoption("full") else 6))


def test_random_edits_are_listed_as_the_kernel_sees_them_and_a_patch_repeats_them(tmp_path, seed):
    with mounted(old := disk_with(tmp_path / "old")) as root:
        Editor(root + b"/top", seed).populate()
        before = describe(root + b"/top")
    with mounted(new := copy(old, "new")) as root:
        Editor(root + b"/top", -seed - 1).edit(random.Random(seed).choice([15, 60]))
        after = describe(root + b"/top")
    assert changes(old, new) == differences(before, after, b"/top") != {}
    assert changes(new, old) == differences(after, before, b"/top")

    with mounted(copy(old, "grader")) as root:
        apply_patch(old, new, root, b"/top")
        assert describe(root + b"/top") == after


@pytest.mark.parametrize(
    ("block", "offset", "changed"),
    [
        (lambda disk: block_of(disk, "/twin", 1), 7, [b"/tests/test.py", b"/twin"]),
        (lambda disk: block_of(disk, "/long"), 99, [b"/long"]),
        (lambda disk: block_of(disk, "/app/src/main.py"), 4, []),  # past its end
        (lambda disk: 4000, 0, []),  # free
    ],
)
def test_a_block_that_is_overwritten_behind_its_inode_changes_every_name_of_its_file(old, new, block, offset, changed):
    overwrite(new, block(new) * BLOCK + offset, b"!")
    assert changes(old, new) == dict.fromkeys(changed, "modified")


def test_a_forged_link_count_hides_no_name(old, new):
    debugfs(new, "sif /twin links_count 1", "sif /twin mode 0100777")
    assert changes(old, new) == {b"/tests/test.py": "modified", b"/twin": "modified"}


def test_a_file_that_is_pointed_at_blocks_which_did_not_change_is_modified(old, new):
    debugfs(new, f"bmap /app/src/main.py 0 {block_of(new, '/twin')}")
    assert changes(old, new) == {b"/app/src/main.py": "modified"}


def test_an_inode_table_that_was_moved_hides_nothing(old, new):
    table = int(debugfs(new, "imap <1>").split()[3].rstrip(","))
    overwrite(new, 3900 * BLOCK, new.read_bytes()[table * BLOCK :][: 64 * BLOCK])
    debugfs(new, "set_bg 0 inode_table 3900", "set_bg 0 checksum calc")
    debugfs(new, "sif /app/noted uid 7")
    assert changes(old, new) == {b"/app/noted": "modified"}


def test_unrelated_filesystems_are_compared_by_their_files(old, tmp_path):
    other = disk_with(tmp_path / "other", member("app/src/main.py", b"main"), member("app/noted", b"text"), inodes=512)
    assert changes(old, other, b"/app") == {b"/app/noted": "modified"}


def test_a_file_without_extents_is_read(old, new):
    with mounted(new) as root:
        open(path := root + b"/app/mapped", "wb").close()
        subprocess.run(["chattr", "-e", path], check=True)
        with open(path, "r+b") as file:
            file.write(content := random.Random(0).randbytes(100 * BLOCK))
    assert disks.answer("read", [new], [b"/app/mapped"], [(5, 1 << 20)]).read() == content[5:]
    overwrite(later := copy(new, "later"), block_of(new, "/app/mapped", 90) * BLOCK, b"forged")
    assert changes(new, later) == {b"/app/mapped": "modified"}


def test_a_path_means_what_it_did_before_the_guest_could_change_its_links(old, new):
    debugfs(new, "rm /lib", "symlink /lib app", "sif /twin uid 7")
    assert changes(old, new, b"/lib") == {b"/lib": "modified", b"/tests/test.py": "modified"}
    assert changes(old, new, b"/lib/test.py") == {b"/tests/test.py": "modified"}


def test_no_link_leads_a_patch_out_of_its_paths(old, new):
    with mounted(new) as root:
        os.rename(root + b"/app", root + b"/moved")
        os.symlink("moved", root + b"/app")
        os.unlink(root + b"/lib")
        os.mkdir(root + b"/lib")
        for path in (b"/lib/test.py", b"/twin"):
            with open(root + path, "wb") as file:
                file.write(b"pass")
    with mounted(copy(old, "grader")) as root:
        before = describe(root)
        apply_patch(old, new, root, b"/app/src", b"/lib", b"/twin")
        assert differences(before, describe(root), b"") == {
            b"/app/src": "deleted",
            b"/app/src/main.py": "deleted",
            b"/lib": "modified",
            b"/lib/test.py": "added",
            b"/twin": "modified",
        }


@pytest.mark.parametrize(
    "step",
    [
        {"action": "remove", "path": "L2FwcHM="},  # /apps
        {"action": "remove", "path": "L2FwcC8uLi90"},  # /app/../t
        {"action": "link", "path": "L2FwcC9h", "data": "L3Rlc3Rz"},  # /app/a, to /tests
    ],
)
def test_a_step_outside_the_paths_is_not_passed_on(step):
    with pytest.raises(WorkloadError, match="leave the paths"):
        list(checked_batches(io.BytesIO(json.dumps(step).encode()), [b"/app"]))


@pytest.mark.parametrize("per_folder", [100, 5000])
def test_what_is_read_follows_the_changes_and_not_the_number_of_files(tmp_path, per_folder):
    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    def cost(count):
        files = (member(f"d{number // per_folder}/f{number}", b"" if number else b"0") for number in range(count))
        with mounted(new := copy(old := disk_with(tmp_path / "old", *files, inodes=6000), "new")) as root:
            for name in (b"f0", b"f7", b"new"):
                with open(root + b"/d0/" + name, "wb") as file:
                    file.write(b"1")
        given = [old, new, disks.indexed(old)], [b"/"], disks.differing_ranges(old, new)
        before = bytes_read()
        assert len(list(Change.read_lines(disks.answer("changes", *given)))) == 3
        return bytes_read() - before

    assert cost(5000) < 2 * cost(50)  # the inodes alone would be 15 times as much


# Journals.


@pytest.mark.parametrize("options", ["", "-c -v 3"])
def test_a_journal_is_replayed_as_e2fsck_does(old, new, tmp_path, options):
    test, main, noted = (block_of(new, path) for path in ("/twin", "/app/src/main.py", "/app/noted"))
    (logged := tmp_path / "logged").write_bytes(bytes.fromhex("c03b3998").ljust(BLOCK, b"x") + b"y" * BLOCK)
    opened = f"journal_open {options}"
    debugfs(new, opened, f"journal_write -b {test},{main} {logged}", "journal_close")
    debugfs(new, opened, f"journal_write -r {main}", f"journal_write -c -b {noted} {logged}", "journal_close")
    with pytest.raises(UnreplayedError):
        changes(old, new)

    ours = disks.replayed(new)
    assert changes(old, ours) == {b"/tests/test.py": "modified", b"/twin": "modified"}
    subprocess.run(["/sbin/e2fsck", "-y", "-E", "journal_only", new], check=True, capture_output=True)
    assert changes(new, ours) == {}


def test_what_the_kernel_has_only_committed_is_found(old, new):
    with mounted(new) as root:
        editor = Editor(root + b"/top", 0)
        editor.populate()
        for _ in range(3):
            editor.edit(10)
            subprocess.run(["sync", "--file-system", root], check=True)
        expected, captured = differences({}, describe(root + b"/top"), b"/top"), copy(new, "captured")
    with pytest.raises(UnreplayedError):
        changes(old, captured)
    ours = disks.replayed(captured)
    assert changes(old, ours) == expected
    assert changes(new, ours) == {}
    with mounted(ours):  # the kernel accepts the emptied journal
        pass
    check_filesystem(ours)
