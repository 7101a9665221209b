import errno
import os

import pytest

from agentenv_host.plugin.files import write_whole


@pytest.mark.parametrize(("options", "mode"), [({}, 0o600), ({"mode": 0o666, "durable": False}, 0o666)])
def test_it_replaces_the_text_and_the_mode(tmp_path, options, mode):
    (path := tmp_path / "note").write_text("an older and longer text")
    write_whole(path, "new", **options)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_that_fails_leaves_the_old_text_and_no_draft(tmp_path, monkeypatch):
    def full_disk(fd):
        raise OSError(errno.ENOSPC, "No space left")

    (path := tmp_path / "note").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        write_whole(path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
