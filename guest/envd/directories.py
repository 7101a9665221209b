"""Making, walking and removing directories. Everything here blocks."""

import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress

from .accounts import Account
from .errors import Code, RequestError

MAX_LISTING_ENTRIES = 100_000


def make_directories(path: str, owner: Account) -> None:
    """Make whatever is missing of `path`."""
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for directory in reversed(missing):
        # Another request may get there first.
        with suppress(FileExistsError):
            os.mkdir(directory, 0o755)
            os.chown(directory, owner.uid, owner.gid, follow_symlinks=False)


def remove(path: str) -> None:
    """Like `rm -rf`: symlinks are not followed, and what is absent is no error."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def walk(top: str, depth: int) -> Iterator[str]:
    """The paths down to `depth` levels below `top`, by name, each directory just before its contents."""
    ahead = _children(top, 1, MAX_LISTING_ENTRIES)
    while ahead:
        path, is_directory, level = ahead.pop()
        yield path
        if is_directory and level < depth:
            with suppress(FileNotFoundError, NotADirectoryError):
                ahead += _children(path, level + 1, MAX_LISTING_ENTRIES - len(ahead))


def _children(directory: str, level: int, limit: int) -> list[tuple[str, bool, int]]:
    with os.scandir(directory) as entries:
        children = [
            (entry.path, entry.is_dir(follow_symlinks=False), level) for entry in itertools.islice(entries, limit + 1)
        ]
    if len(children) > limit:
        raise RequestError(Code.FAILED_PRECONDITION, f"the listing has more than {MAX_LISTING_ENTRIES} entries")
    return sorted(children, reverse=True)
