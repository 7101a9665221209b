from pathlib import Path

import pytest

from agentenv_host.plugin.errors import HostError
from agentenv_plugins.debian import packages


def test_missing_tools_are_named_by_package(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert packages.missing_tools() == []
    monkeypatch.setattr(packages, "search_path", lambda: str(tmp_path))
    monkeypatch.setattr(packages, "KEYRING", tmp_path / "absent.gpg")
    with pytest.raises(HostError, match="apt install debian-archive-keyring e2fsprogs mmdebstrap"):
        packages.extract_packages(["busybox"], tmp_path / "debian")


def test_a_failure_shows_the_end_of_the_output(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    failing = tmp_path / "mmdebstrap"
    failing.write_text("#!/bin/sh\necho first words\nseq 100\necho E: no route >&2\nexit 25\n")
    failing.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(HostError, match=r"(?s)status 25.*E: no route.*Debian's mirror") as failure:
        packages.extract_packages(["busybox"], tmp_path / "debian")
    assert "first words" not in str(failure.value)
