"""Folders of built files, named by a digest of what went into them."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv_host.plugin.files import sync

GUEST_SOURCES = Path(__file__).with_name("guest")


def digest_sources(version: str, sources: Iterable[Path]) -> str:
    """Covers names and contents only: a wheel keeps neither the location nor the modes of these files."""
    digest = hashlib.sha256(version.encode())
    for source in sorted(sources):
        digest.update(b"\0%s\0" % bytes(source.relative_to(GUEST_SOURCES)))
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()


@contextmanager
def cached(folder: Path, digest: str, build: Callable[[Path, Path], None]) -> Iterator[Path]:
    """Yield `folder/digest`, first calling `build(output, scratch)` if it does not exist.

    A folder keeps its newest result only. It is locked until the block ends, so nobody supersedes the result
    while the block reads it.
    """
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    result = folder / digest
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            with _workspace(folder / "work") as (output, scratch):
                build(output, scratch)
                _flush(output)
                output.rename(result)
        for other in list(folder.iterdir()):
            if other.is_dir() and other != result:
                _discard(other)
        yield result


@contextmanager
def _workspace(folder: Path) -> Iterator[tuple[Path, Path]]:
    if folder.exists():  # left by a build that was killed
        shutil.rmtree(folder)
    output, scratch = folder / "output", folder / "scratch"
    output.mkdir(parents=True)
    scratch.mkdir()
    try:
        yield output, scratch
    finally:
        shutil.rmtree(folder)


def _flush(folder: Path) -> None:
    """Without this, a power cut could leave a published folder of empty files."""
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            sync(path)


def _discard(folder: Path) -> None:
    """Renamed first, so that an interruption leaves no half of a result under its digest."""
    shutil.rmtree(folder.rename(folder.with_suffix(".discarded")))
