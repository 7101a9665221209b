"""`agentenv cp` against a real envd, whose files are this machine's."""

import os
import stat
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from agentenv_host.cli import main
from agentenv_host.plugin import tree_archive
from agentenv_plugins.cli.client import Client
from agentenv_plugins.cli.guest import Guest
from tests.images.folders import contents, sample_tree

both_ways = pytest.mark.parametrize("way", ["in", "out"])


@pytest.fixture
def cp(envd, monkeypatch, tmp_path):
    described = {"sandboxID": "sbx1", "envdAccessToken": envd.token}
    monkeypatch.setattr(Guest, "by_prefix", lambda _, user: Guest(Client(), described, user))
    monkeypatch.setattr(tree_archive, "GUEST_PYTHON", sys.executable)
    monkeypatch.setattr(tree_archive, "GUEST_BUSYBOX", "/bin/busybox")
    environment = {"AGENTENV_URL": f"http://127.0.0.1:{envd.port}", "AGENTENV_API_KEY": "unused"}

    def copy(way, source, target, *options, status=0):
        source, target = f"{tmp_path}/{source}", f"{tmp_path}/{target}"
        paths = (source, f"sbx1:{target}") if way == "in" else (f"sbx1:{source}", target)
        done = CliRunner().invoke(main, ["cp", *options, *paths], env=environment)
        assert done.exit_code == status, done.output
        return done.output

    return copy


@pytest.fixture
def places(tmp_path):
    for name in ("src/f", "there/other", "file"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "to-src").symlink_to("src")
    (tmp_path / "to-there").symlink_to("there")
    return SimpleNamespace(copies=lambda: {name for name, about in contents(tmp_path).items() if b"src/f" in about})


@both_ways
@pytest.mark.parametrize(
    ("source", "target", "copy"),
    [
        ("src", "new", "new/f"),
        ("src", "new/", "new/f"),
        ("src/.", "new", "new/f"),
        ("src", "there", "there/src/f"),
        ("src/", "there/", "there/src/f"),
        ("src/.", "there", "there/f"),
        ("to-src", "to-there", "there/to-src/f"),
        ("src/f", "new", "new"),
        ("src/f", "file", "file"),
        ("src/f", "there", "there/f"),
    ],
)
def test_the_copy_is_named_as_by_docker(cp, places, tmp_path, way, source, target, copy):
    (tmp_path / "there").chmod(0o711)
    assert cp(way, source, target) == ""
    assert places.copies() == {"src/f", copy}
    assert (tmp_path / "there/other").exists()
    assert stat.S_IMODE((tmp_path / "there").stat().st_mode) == 0o711


@both_ways
def test_a_tree_keeps_its_modes_links_and_times_and_gets_its_new_owner(cp, tmp_path, nobody, way):
    tree = sample_tree(tmp_path / "tree")
    cp(way, "tree", "copy")
    assert contents(tmp_path / "copy") == contents(tree)
    owners = {(status := path.lstat()).st_uid for path in (tmp_path / "copy").rglob("*")}
    assert (owners, status.st_gid) == (({nobody.pw_uid}, nobody.pw_gid) if way == "in" else ({0}, 0))


@both_ways
def test_a_new_file_gets_the_mode_and_time_and_an_old_one_keeps_its_mode(cp, places, tmp_path, way):
    (tmp_path / "src/f").chmod(0o751)
    os.utime(tmp_path / "src/f", (1e9, 1e9))
    (tmp_path / "file").chmod(0o600)
    cp(way, "src/f", "new")
    cp(way, "src/f", "file")
    new, old = (tmp_path / "new").stat(), (tmp_path / "file").stat()
    assert (stat.S_IMODE(new.st_mode), new.st_mtime, stat.S_IMODE(old.st_mode)) == (0o751, 1e9, 0o600)


@both_ways
def test_special_files_draw_a_warning_and_set_id_bits_do_not_come_out(cp, places, tmp_path, way):
    os.mkfifo(tmp_path / "src/pipe")
    (tmp_path / "src/f").chmod(0o4755)
    assert "pipe is left out" in cp(way, "src", "new")
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new").iterdir()} == {
        "f": 0o4755 if way == "in" else 0o755
    }


@both_ways
def test_a_refusal_says_why_and_leaves_no_process(cp, places, sandbox, eventually, tmp_path, way):
    (tmp_path / "src/large").write_bytes(bytes(20 << 20))
    (tmp_path / "there/f").mkdir()
    assert f"{tmp_path}/file" in cp(way, "src", "file", status=1)
    assert "there/f: Is a directory" in cp(way, "src/.", "there", status=1)
    assert "No such file" in cp(way, "absent", "new", status=1)
    assert places.copies() == {"src/f"}
    eventually(lambda: sandbox.commands.list() == [])


def test_missing_parents_are_made_only_in_the_sandbox(cp, places, tmp_path, nobody):
    assert "does not exist" in cp("out", "src", "a/b", status=1)
    cp("in", "src", "a/b")
    assert (places.copies(), (tmp_path / "a").stat().st_uid) == ({"src/f", "a/b/f"}, nobody.pw_uid)


@pytest.mark.parametrize("source", ["src", "src/large"])
def test_no_more_is_taken_than_the_limit(cp, places, tmp_path, source):
    (tmp_path / "src/large").write_bytes(bytes(3 << 20))
    assert "more than 2 MiB" in cp("out", source, "there", "--max-mib", "2", status=1)
    assert not list((tmp_path / "there").rglob("large"))
    cp("out", source, "there", "--max-mib", "4")


def test_a_link_that_came_with_one_copy_is_not_followed_by_the_next(cp, places, tmp_path):
    (tmp_path / "there/f").symlink_to(tmp_path / "file")
    cp("out", "src/f", "there")
    assert places.copies() == {"src/f", "there/f"}
