import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from agentenv_plugins.debian import build_cache
from agentenv_plugins.debian.build_cache import cached, digest_sources


def fill(output: Path, scratch: Path) -> None:
    (scratch / "litter").touch()
    (output / "file").write_text("built")


def fail(output: Path, scratch: Path) -> None:
    fill(output, scratch)
    raise RuntimeError("the build ran")


def contents(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()} - {"lock"}


def test_a_result_is_reused(tmp_path: Path) -> None:
    for build in (fill, fail):
        with cached(tmp_path, "one", build) as result:
            assert contents(result) == {"file"}


def test_a_new_result_supersedes_the_old_but_a_failed_build_does_not(tmp_path: Path) -> None:
    with cached(tmp_path, "one", fill):
        pass
    with pytest.raises(RuntimeError), cached(tmp_path, "two", fail):
        pass
    assert contents(tmp_path) == {"one"}
    with cached(tmp_path, "two", fill):
        assert contents(tmp_path) == {"two"}


def test_what_a_killed_build_left_is_not_published(tmp_path: Path) -> None:
    (tmp_path / "work/output").mkdir(parents=True)
    (tmp_path / "work/output/half").touch()
    with cached(tmp_path, "one", fill) as result:
        assert contents(result) == {"file"}


def test_a_second_build_waits_for_the_first_and_takes_its_result(tmp_path: Path) -> None:
    started, proceed = threading.Event(), threading.Event()

    def slow(output: Path, scratch: Path) -> None:
        started.set()
        proceed.wait(10)
        fill(output, scratch)

    def fetch() -> str:
        with cached(tmp_path, "one", fail if started.is_set() else slow) as result:
            return (result / "file").read_text()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(fetch)
        assert started.wait(10)
        second = pool.submit(fetch)
        assert not wait([second], timeout=0.1).done
        proceed.set()
        assert first.result() == second.result() == "built"


def test_a_digest_follows_names_contents_and_version_but_not_location_or_mode(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    original = digest_sources("1", [build_cache.GUEST_SOURCES / "init"])
    init = Path(shutil.copyfile(build_cache.GUEST_SOURCES / "init", tmp_path / "init"))
    monkeypatch.setattr(build_cache, "GUEST_SOURCES", tmp_path)
    assert digest_sources("1", [init]) == original
    assert digest_sources("2", [init]) != original
    assert digest_sources("1", [Path(shutil.copy(init, tmp_path / "other"))]) != original
    init.write_text("edited")
    assert digest_sources("1", [init]) != original
